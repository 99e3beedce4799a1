"""Whether `kilnline score` was given scenes or text, since a language model can take either."""

from pathlib import Path

from kilnline.branches.physics.sources.files import read_file, scene_files
from kilnline.core.errors import KilnlineError


def holds_scenes(source: Path) -> bool:
    """Whether its first file begins with a scene's header."""
    try:
        first = scene_files(source)[0]
        for raw in read_file(first, str(first)):
            raw.parse(frames=1)
            return True
    except (KilnlineError, OSError):  # the reader of text says what is wrong, if anything is
        pass
    return False
