"""Rasters on a web server, which a manifest lists in place of files."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kilnline.core.errors import KilnlineError

_SCHEME = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)


@dataclass(frozen=True)
class Url:
    """An HTTP address. It prints without its query and password, since those may be secret."""

    signed: str = field(repr=False)  # as the manifest gives it; only for making requests

    def __str__(self) -> str:
        parts = urlsplit(self.signed)
        host = parts.netloc.rpartition("@")[2]
        return f"{parts.scheme}://{host}{parts.path}"

    @property
    def path(self) -> Path:
        """The host and the folders as a relative path, which is read as a file's name would be."""
        return Path(unquote(str(self).partition("://")[2]))

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def suffix(self) -> str:
        return self.path.suffix

    def redact(self, message: str) -> str:
        """Remove this URL's secrets from a library's message."""
        parts = urlsplit(self.signed)
        message = message.replace(self.signed, str(self))
        for secret in (parts.query, parts.password):
            if secret:
                message = message.replace(secret, "...")
        return message


RasterFile = Path | Url


def is_url(cell: str) -> bool:
    return _SCHEME.match(cell) is not None


def parse_url(cell: str, place: str) -> Url:
    """Check a manifest's cell. The messages do not repeat it, since it may hold a token."""
    try:
        parts = urlsplit(cell)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        has_host = False
    if not has_host or not cell.isprintable():
        raise KilnlineError(f"{place}: this is no valid URL. Write it as https://HOST/PATH.")
    if parts.scheme not in ("http", "https"):
        raise KilnlineError(
            f"{place}: {parts.scheme}:// cannot be read. Give the file's https:// address, signed "
            "if it is private."
        )
    return Url(parts._replace(fragment="").geturl().replace(" ", "%20"))
