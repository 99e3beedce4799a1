"""Model -> scores and samples."""

from kilnline.core.files import atomic_folder
from kilnline.engine.devices import pick_device
from kilnline.lm.models import load_model
from kilnline.project.stage import Stage
from kilnline.scoring.evaluation import write_evaluation
from kilnline.text.scoring.evaluate import evaluate
from kilnline.text.settings import Settings
from kilnline.tokens.bpe import load_tokenizer


def run(stage: Stage[Settings]) -> None:
    paths = stage.paths
    model = load_model(paths.model).to(pick_device(stage.runtime.device))
    evaluation, metrics = evaluate(
        model, load_tokenizer(paths.tokenizer), paths.dataset, paths.tokens, stage.settings.evaluate
    )
    with atomic_folder(paths.evaluation) as folder:
        write_evaluation(evaluation, metrics, folder, paths.reports)
