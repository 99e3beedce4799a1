"""A file on the Hub that opens as a file on disk does, so that one reader serves both."""

import io
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

from kilnline.core.hub import fetch

_BUFFER_BYTES = 2**22  # one request's worth


class HubFile(NamedTuple):
    """Has as much of `pathlib.Path` as the readers use, and fetches only what they read."""

    url: str  # as fsspec takes it, with the commit
    name: str  # without its folders
    size: int
    place: str  # for messages

    def open(self, mode: str = "rb", buffering: int = -1) -> IO[bytes]:
        """With `buffering=0`, each read is one request for just those bytes."""
        assert mode == "rb"
        stream: Any = _RemoteBytes(self)
        return stream if buffering == 0 else _ReadAhead(stream)

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self.size)


class _ReadAhead(io.BufferedReader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream, _BUFFER_BYTES)

    def read1(self, size: int = -1, /) -> bytes:
        """Text is decoded through this, which would otherwise make a request for every 8 kB."""
        return self.read(size)


class _RemoteBytes(io.RawIOBase):
    """A failed request is tried again here, below the readers, so no fault in the data is."""

    def __init__(self, file: HubFile) -> None:
        self._file = file
        self._position = 0
        self._opened: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        wanted = min(len(buffer), self._file.size - self._position)
        if wanted <= 0:
            return 0
        content = fetch(lambda: self._read(wanted), self._file.place)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _read(self, size: int) -> bytes:
        import fsspec

        opened = self._opened
        self._opened = None  # if this attempt fails, the next one opens the file again
        if opened is None:
            filesystem, path = fsspec.url_to_fs(self._file.url)
            opened = filesystem.open(path, "rb", cache_type="none")
        opened.seek(self._position)
        content = opened.read(size)
        self._opened = opened
        return content
