"""The one error type that users see, and how commands report it."""

import errno
import io
import sys
from collections.abc import Callable

Wording = str  # marks text that only people read, which fingerprints leave out (see wording.py)

RESTORE = Wording("Copy it again, or in its project run `kilnline repair` and `dvc repro`.")
MEMORY_ADVICE = Wording(
    "out of memory. Raise train.accumulation (training resumes, with the same result), set "
    "train.activation_checkpointing to true, or choose a smaller model."
)
_ALLOCATION_FAILURES = ("out of memory", "can't allocate memory", "bad_alloc", "_ALLOC_FAILED")


class KilnlineError(Exception):
    """Something the user can fix. The message names the place and the fix."""

    status = 1  # the command's exit status


class SettingError(KilnlineError):
    """Raised by a settings class's `__post_init__`; `build` puts the section before the key."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")


def listed(names: list[str], most: int = 8) -> str:
    """Join the first few names for a message, and say how many more there are."""
    first = ", ".join(names[:most])
    more = len(names) - most
    return f"{first} and {more:,} more" if more > 0 else first


def run_reporting_errors(command: Callable[[], int | None]) -> int:
    """Return the command's exit status, printing foreseeable failures without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper) and (
        sys.stdout.errors == "strict" or sys.stdout.encoding != "utf-8"
    ):
        sys.stdout.reconfigure(errors="backslashreplace")  # for terminals that are not UTF-8
    try:
        return command() or 0
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except (KilnlineError, OSError, MemoryError, RuntimeError) as error:
        message = advice(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr, flush=True)
        return error.status if isinstance(error, KilnlineError) else 1


def advice(error: BaseException) -> Wording | None:
    """Return what to tell the user, or None for an error that nobody foresaw."""
    if isinstance(error, KilnlineError):
        return str(error)
    if isinstance(error, OSError):
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"the disk is full ({error}). Free some space and run again."
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    # torch reports a lost rank and a failed allocation as plain RuntimeErrors.
    if "Connection closed by peer" in str(error) or "Connection reset by peer" in str(error):
        return "another training rank died. Run again to resume from the last checkpoint."
    return MEMORY_ADVICE if is_out_of_memory(error) else None


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return any(phrase in str(error) for phrase in _ALLOCATION_FAILURES)
