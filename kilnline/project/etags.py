"""Asks web servers which version of each file they hold, without downloading any."""

from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx

from kilnline.core.errors import KilnlineError, Wording
from kilnline.core.retries import Failure, with_retries
from kilnline.project.fingerprint import digest

_TIMEOUT_SECONDS = 30
_HURRIED_SECONDS = 10
_REQUESTS_AT_ONCE = 8
# Not HEAD, since a URL is often signed for GET alone.
_FIRST_BYTE = {"Range": "bytes=0-0", "Accept-Encoding": "identity"}
_FIX = Wording("Check the URL, the network, and that its signature has not expired.")
UNVERSIONED = "no ETag"


class Versions(NamedTuple):
    hashes: dict[str, str]  # by address; UNVERSIONED where a server tells nothing
    failures: dict[str, KilnlineError]  # by address


def ask_versions(urls: Mapping[str, str], known: Collection[str]) -> Versions:
    """Hash each file's ETag. `urls` gives the URL to ask by its address, which holds no secret.

    A `known` address has a version to fall back on, so a silent server gets only one try for it.
    """
    failed_hosts: dict[str, KilnlineError] = {}

    def ask(address: str) -> str | KilnlineError:
        host = urlsplit(address).netloc
        if host in failed_hosts:  # each of its thousand files would wait for the same timeout
            return failed_hosts[host]
        hurry = address in known
        errors = []

        def explain(error: Exception) -> Failure | None:
            errors.append(error)
            return _failure(error, hurry)

        try:
            return with_retries(
                lambda: _version(client, urls[address], hurry), explain, address, _FIX
            )
        except KilnlineError as error:
            if not _is_about_the_file(errors[-1]):
                failed_hosts[host] = error
            return error

    with (
        httpx.Client(follow_redirects=True) as client,
        ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool,
    ):
        answers = list(pool.map(ask, urls))
    versions = Versions({}, {})
    for address, answer in zip(urls, answers, strict=True):
        if isinstance(answer, KilnlineError):
            versions.failures[address] = answer
        else:
            versions.hashes[address] = answer
    return versions


def _version(client: httpx.Client, url: str, hurry: bool) -> str:
    timeout = _HURRIED_SECONDS if hurry else _TIMEOUT_SECONDS
    with client.stream("GET", url, headers=_FIRST_BYTE, timeout=timeout) as response:
        response.raise_for_status()
        if response.status_code == httpx.codes.PARTIAL_CONTENT:
            response.read()  # which frees the connection for the next request
    headers = response.headers
    if "ETag" in headers:
        return digest(headers["ETag"])
    if "Last-Modified" in headers:
        return digest([headers["Last-Modified"], headers.get("Content-Range")])
    return UNVERSIONED


def _failure(error: Exception, hurry: bool) -> Failure | None:
    """Give a reason in our own words, since httpx's would repeat the URL with its token."""
    if isinstance(error, httpx.HTTPStatusError):
        return Failure(Wording(f"the server answers {error.response.status_code}"))
    if isinstance(error, httpx.HTTPError):
        return Failure(
            Wording(f"the server cannot be reached ({type(error).__name__})"), is_final=hurry
        )
    if isinstance(error, httpx.InvalidURL | UnicodeError):
        return Failure(Wording("this is no valid URL"), is_final=True)
    return None


def _is_about_the_file(error: Exception) -> bool:
    return isinstance(error, httpx.HTTPStatusError) and error.response.status_code in (403, 404)
