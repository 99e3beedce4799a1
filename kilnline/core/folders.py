"""What a train stage reads and writes, in any branch."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Folders(NamedTuple):
    tokenizer: Path
    tokens: Path
    output: Path
    reports: Path
    checkpoints: Callable[..., Path]  # a folder for the settings that it is given
