"""Score models on any text, any language model on scenes, or a MAE on images."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kilnline.cli.options import add_model_options
from kilnline.core.errors import KilnlineError
from kilnline.core.locations import absence, is_absent, local_path, model_location

_LONGEST_CONTEXT = 2**20  # for a model that has no limit of its own


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="an export folder, a run's name or the Hub's OWNER/NAME; several are compared",
    )
    parser.add_argument("source", metavar="TEXT", help="a file or folder of text, scenes or images")
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    parser.add_argument(
        "--task",
        choices=("text", "minimal-pairs", "multiple-choice"),
        default="text",
        help="what the file holds (text)",
    )
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="how to read it: a key of text.data or mae.data, as in field=body or nodata=0; for a "
        "test, answers_from or rename",
    )
    parser.add_argument("--labels", metavar="FOLDER", help="SITE.tif rasters, to probe a MAE")
    parser.add_argument(
        "--context", type=int, help="the most tokens that a model sees (its own, up to 2048)"
    )
    parser.add_argument(
        "--scale", type=float, default=1.0, help="for scenes: pixels in a unit of length (1)"
    )
    parser.add_argument(
        "--long-horizon", type=int, metavar="N", help="for scenes: frames in long rollouts (120)"
    )
    parser.add_argument(
        "--codec",
        help="for scenes: the text that a model of another branch or maker reads (motion)",
    )
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from kilnline.branches.mae.inference.recognise import is_mae
    from kilnline.scoring.tables import plain_table

    is_for_scenes = _scores_scenes(arguments)
    if not is_for_scenes and (arguments.scale != 1 or arguments.long_horizon is not None):
        raise KilnlineError("--scale and --long-horizon are for scenes. Leave them out.")
    if is_mae(arguments.models[0], arguments.source):
        _score_images(arguments)
        return
    if arguments.labels:
        raise KilnlineError("--labels is for a MAE. Leave it out.")
    if is_for_scenes:
        _score_scenes(arguments)
        return
    if local_path(arguments.source) is None or is_absent(arguments.source):
        raise KilnlineError(
            f"{arguments.source} {absence(arguments.source)}. Give a file or folder."
        )
    if arguments.task == "text":
        scores, tables = _score_text(arguments)
    else:
        scores, tables = _score_choices(arguments)
    if arguments.json:
        listed = [{"model": name, **scores[name]} for name in arguments.models]
        print(json.dumps(listed if len(listed) > 1 else listed[0], indent=1))
    else:
        print(*map(plain_table, tables), sep="\n\n")


def _scores_scenes(arguments: argparse.Namespace) -> bool:
    """Whether scenes are to be scored. A physics model reads no other; else the files tell."""
    if arguments.codec or _physics_export(arguments.models[0], ("text", "physics")):
        return True
    source = local_path(arguments.source)
    if source is None or arguments.data or arguments.task != "text":
        return False
    from kilnline.branches.physics.sources.recognise import holds_scenes

    return holds_scenes(source)


def _physics_export(name: str, branches: tuple[str, ...]) -> Path | None:
    """Return the folder of a physics model, or None for any other model.

    A run's name stands for its model of the first of these branches that it has.
    """
    from kilnline.branches.physics.data.settings import CODEC_FILE

    for branch in branches:
        folder = local_path(model_location(name, branch))
        if folder and folder.is_dir():
            return folder if (folder / CODEC_FILE).is_file() else None
    return None


def _models(arguments: argparse.Namespace) -> Iterator[tuple[str, Any, Any, int]]:
    """Yield each name, model, tokenizer and context. All are found before any is scored."""
    from kilnline.branches.text.likelihood import usual_context
    from kilnline.branches.text.models import open_model
    from kilnline.engine.devices import pick_device
    from kilnline.lm.locate import find_model
    from kilnline.lm.pretrained import context_length

    device = pick_device(arguments.device, "--device")
    context = arguments.context
    for name in arguments.models[1:]:
        find_model(name, "text", "MODEL")
    for name in dict.fromkeys(arguments.models):
        model, tokenizer = open_model(name, device, trust_remote_code=arguments.trust_remote_code)
        limit = context_length(model) or _LONGEST_CONTEXT
        if context is not None and not 1 <= context <= limit:
            raise KilnlineError(f"--context: {name} takes 1 to {limit} tokens. Choose among those.")
        yield name, model, tokenizer, context or usual_context(model)


def _score_text(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[Any]]:
    from kilnline.branches.text.data.settings import DataSettings
    from kilnline.branches.text.score import costs_of, read_corpus, summarise
    from kilnline.config.layers import with_overrides
    from kilnline.config.schema import build

    settings = build(DataSettings, with_overrides({}, arguments.data), "--data")
    documents = read_corpus(arguments.source, settings)
    costs = {
        name: costs_of(name, model, tokenizer, documents, context)
        for name, model, tokenizer, context in _models(arguments)
    }
    scores, table = summarise(costs)
    return scores, [table]


def _score_choices(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[Any]]:
    from kilnline.branches.text.choices import accuracy_table, group_tables, score_questions
    from kilnline.branches.text.score import read_test
    from kilnline.branches.text.settings import QuestionSettings
    from kilnline.config.layers import with_overrides
    from kilnline.config.schema import build

    settings = build(QuestionSettings, with_overrides({}, arguments.data), "--data")
    questions = read_test(arguments.source, settings, pairs=arguments.task == "minimal-pairs")
    scores = {
        name: score_questions(model, tokenizer, questions, context, shown=True)
        for name, model, tokenizer, context in _models(arguments)
    }
    title = arguments.source
    return scores, [*group_tables(title, scores), accuracy_table(title, scores)]


def _score_scenes(arguments: argparse.Namespace) -> None:
    from kilnline.branches.physics.scoring.files import SceneFiles
    from kilnline.engine.devices import pick_device
    from kilnline.scoring.tables import plain_table

    if arguments.task != "text" or arguments.data or arguments.context is not None:
        raise KilnlineError("--task, --data and --context are for text models. Leave them out.")
    if len(arguments.models) > 1:
        raise KilnlineError("on scenes, models are scored one at a time. Give only one.")
    name = arguments.models[0]
    export = _physics_export(name, ("physics",))
    if export and arguments.codec:
        raise KilnlineError(f"--codec: {name} keeps the codec that it was trained with. Omit it.")
    device = pick_device(arguments.device, "--device").type
    trust = arguments.trust_remote_code
    scenes = SceneFiles(Path(arguments.source), arguments.scale, arguments.long_horizon)
    if export:
        evaluation, metrics = scenes.score_export(export, device, trust)
    else:
        evaluation, metrics = scenes.score_language_model(name, arguments.codec, device, trust)
    if arguments.json:
        print(json.dumps(metrics, indent=1))
    else:
        print(*map(plain_table, reversed(evaluation.tables)), evaluation.verdict, sep="\n\n")


def _score_images(arguments: argparse.Namespace) -> None:
    from kilnline.branches.mae.inference.score import score_images
    from kilnline.config.layers import with_overrides
    from kilnline.engine.devices import pick_device
    from kilnline.scoring.tables import plain_table

    if len(arguments.models) > 1:
        raise KilnlineError("MAEs are scored one at a time. Give only one.")
    if arguments.task != "text" or arguments.context is not None:
        raise KilnlineError("--task and --context are for text models. Leave them out.")
    for path in (arguments.source, arguments.labels):
        if is_absent(path):
            raise KilnlineError(f"{path} {absence(path)}. Check the path.")
    name = arguments.models[0]
    data = with_overrides({}, arguments.data)
    device = pick_device(arguments.device, "--device")
    evaluation, metrics = score_images(name, arguments.source, data, arguments.labels, device)
    if arguments.json:
        print(json.dumps(metrics, indent=1))
    else:
        print(*map(plain_table, evaluation.tables), evaluation.verdict, sep="\n\n")
