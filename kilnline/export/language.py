"""A language model's export: the transformers folder and its tokenizer."""

from pathlib import Path

from kilnline.core.export_settings import ExportSettings
from kilnline.core.files import read_json
from kilnline.export.folder import copy_files, describe_export


def export_language_model(
    folder: Path, branch: str, data: Path, settings: ExportSettings, *, about: str, usage: str
) -> None:
    """`usage` is Python that may use `model` and `tokenizer`."""
    copy_files(data / "model", folder)
    copy_files(data / "tokenizer", folder)
    # The GRU is not one of transformers' classes; its short source is in the folder.
    trust = ", trust_remote_code=True" if "auto_map" in read_json(folder / "config.json") else ""
    loading = (
        "from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
        f'model = AutoModelForCausalLM.from_pretrained("."{trust})\n'
        f'tokenizer = AutoTokenizer.from_pretrained("."{trust})\n'
    )
    describe_export(folder, branch, data, about=about, usage=loading + usage.strip())
