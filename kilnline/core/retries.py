"""Trying a request to a server again."""

import re
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from kilnline.core.errors import KilnlineError

T = TypeVar("T")

ATTEMPTS = 5
FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 3600
_FINAL_STATUSES = (401, 403, 404)


class Failure(NamedTuple):
    reason: str
    is_final: bool = False


def with_retries(
    request: Callable[[], T], explain: Callable[[Exception], Failure | None], place: str, fix: str
) -> T:
    """Return the request's result, trying again after a wait that doubles each time.

    An error that `explain` gives None for is not the server's, and is raised as it is.
    """
    attempt = 0
    while True:
        try:
            return request()
        except KilnlineError:
            raise
        except Exception as error:
            failure = explain(error)
            if failure is None:
                raise
            attempt += 1
            response = _response_behind(error)
            status = getattr(response, "status_code", None)
            asked = _seconds_asked(response)
            is_final = status in _FINAL_STATUSES or (failure.is_final and status is None)
            if asked > _LONGEST_WAIT_SECONDS:
                raise KilnlineError(
                    f"{place} asks us to wait {asked:,.0f} s. Run again then."
                ) from None
            if is_final or attempt == ATTEMPTS:
                raise KilnlineError(f"{place}: {failure.reason}. {fix}") from None
            wait = max(asked, FIRST_WAIT_SECONDS * 2 ** (attempt - 1))
            note = f"{place}: {failure.reason}; trying again in {wait:.3g} s"
            print(note, file=sys.stderr, flush=True)
            time.sleep(wait)


def _response_behind(error: BaseException | None) -> Any:
    """Return the server's answer, or None. Clients wrap it in errors of their own."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__ or error.__context__
    return getattr(error, "response", None)


def _seconds_asked(response: Any) -> float:
    """Return the wait in `Retry-After`, as seconds or a date, or else in the Hub's `RateLimit`."""
    headers = getattr(response, "headers", {})
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    import email.utils  # only now, since every run loads this module

    moment = email.utils.parsedate_tz(after)
    if moment:
        return email.utils.mktime_tz(moment) - time.time()
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(spent[1]) if spent else 0.0
