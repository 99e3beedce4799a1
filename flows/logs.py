"""Keeps a run's log readable."""

import logging

from kilnline.core.errors import KilnlineError


def hide_tracebacks_of_our_errors() -> None:
    """Log only the message of a KilnlineError, which already names the place and the fix."""
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_drop_traceback)


def _drop_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], KilnlineError):
        record.exc_info = None
    return True
