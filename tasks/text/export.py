"""Model and scores -> a transformers folder."""

from kilnline.core.files import atomic_folder
from kilnline.export.language import export_language_model
from kilnline.project.stage import Stage
from kilnline.text.settings import Settings

ABOUT = "A small causal language model, trained from random weights. It only continues text."
USAGE = """
prompt = tokenizer("The", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=30)[0], skip_special_tokens=True))
"""


def run(stage: Stage[Settings]) -> None:
    with atomic_folder(stage.paths.export) as folder:
        export_language_model(
            folder, "text", stage.paths.data, stage.settings.export, about=ABOUT, usage=USAGE
        )
