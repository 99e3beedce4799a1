"""Model, codec and scores -> a transformers folder."""

from kilnline.core.files import atomic_folder
from kilnline.export.language import export_language_model
from kilnline.physics.settings import Settings
from kilnline.project.stage import Stage

ABOUT = (
    "A small language model, trained from random weights, that reads what one rigid body touches "
    "in a 2D scene and writes how its motion changes in one frame. `kilnline predict` rolls whole "
    "scenes forward with this folder alone."
)
USAGE = """
# " o" is a disc and " q" asks what happens. Touching nothing, it should fall freely: " f".
prompt = tokenizer(" o q", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0]))
"""


def run(stage: Stage[Settings]) -> None:
    with atomic_folder(stage.paths.export) as folder:
        export_language_model(
            folder,
            "physics",
            stage.paths.data,
            stage.settings.export,
            about=ABOUT,
            usage=USAGE,
            prompt=" o q",
        )
