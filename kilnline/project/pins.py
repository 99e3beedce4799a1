"""What a branch's remote names stand for in this run: one commit, and its files' hashes.

`link` writes the pins beside the fingerprints, and the other stages only read them. No stage
depends on that file itself. Its fingerprint holds the hashes of the files that it reads.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from kilnline.core.errors import KilnlineError
from kilnline.core.formats import Format

PINS = Format("kilnline-pins", 1)


@dataclass(frozen=True)
class Pin:
    commit: str  # empty for what is not on the Hub
    files: dict[str, str]  # path or URL -> hash, of those that the branch reads
    chosen_by: str  # a hash of the params that decide which files those are


Pins = dict[str, Pin]  # by the name as params spell it


def read_pins(path: Path) -> Pins:
    """Empty for a missing or damaged file, as after a merge conflict. `link` writes it again."""
    with suppress(KilnlineError, TypeError, AttributeError):
        return {name: Pin(**pin) for name, pin in PINS.read(path)["pins"].items()}
    return {}


def write_pins(path: Path, pins: Pins) -> None:
    if not pins:
        path.unlink(missing_ok=True)
    elif pins != read_pins(path):
        PINS.write(path, {"pins": {name: asdict(pins[name]) for name in sorted(pins)}})
