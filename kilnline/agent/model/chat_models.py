"""Someone else's chat model, from a folder or the Hub, with or without LoRA."""

from pathlib import Path
from typing import Any

import torch

from kilnline.core.errors import KilnlineError
from kilnline.core.hub import with_retries
from kilnline.core.locations import local_path

# No pickles and no code.
_HUB_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors"]


def find_chat_model(name: str) -> tuple[Path, str | None]:
    """The model's folder, and its commit if it had to come from the Hub."""
    folder = local_path(name)
    if folder is not None and folder.is_dir():
        return folder, None
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")

    def download() -> str:
        return snapshot_download(
            repository, revision=revision or None, allow_patterns=_HUB_FILES, ignore_patterns="*/*"
        )

    folder = Path(
        with_retries(download, f"agent.model.chat_model: no folder, so {name} on the Hub")
    )
    return folder, folder.name


def with_lora(model: Any, rank: int, seed: int) -> Any:
    """Only adapters on the linear layers are trained. They start as no change."""
    try:
        import peft
    except ImportError:
        raise KilnlineError('agent.model.lora_rank needs peft: pip install ".[lora]"') from None
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)
