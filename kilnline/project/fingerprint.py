"""A stage's fingerprint: the params, code and data that its result depends on.

DVC sees one small file a stage, which changes if, and only if, one of those does.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kilnline.core.errors import KilnlineError
from kilnline.core.files import write_text
from kilnline.core.formats import Format

FINGERPRINT = Format("kilnline-fingerprint", 1)


@dataclass(frozen=True)
class Fingerprint:
    params: dict[str, Any]  # by dotted key, as the stage gets them
    code: dict[str, str]  # path -> hash
    data: dict[str, str]  # path or URL -> hash

    def text(self) -> str:
        return json.dumps(FINGERPRINT.stamp(asdict(self)), indent=1) + "\n"

    def write(self, path: Path) -> bool:
        """Write the file unless it already says the same, and return whether it changed."""
        if path.is_file() and path.read_bytes() == self.text().encode():
            return False
        write_text(path, self.text())
        return True

    def changes(self, other: "Fingerprint") -> list[str]:
        """Return the params and files that differ."""
        own = self.params | self.data | self.code
        others = other.params | other.data | other.code
        return [name for name in own | others if own.get(name) != others.get(name)]


def parse_fingerprint(text: str | bytes) -> Fingerprint | None:
    """Return None for a damaged one, as after a merge conflict. `link` simply writes it again."""
    with suppress(ValueError, KilnlineError):
        stored = FINGERPRINT.check(json.loads(text), "")
        return Fingerprint(stored["params"], stored["code"], stored["data"])
    return None


def read_fingerprint(path: Path) -> Fingerprint | None:
    return parse_fingerprint(path.read_bytes()) if path.is_file() else None


def digest(value: Any) -> str:
    """Hash any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
