"""Asks the Hub and other servers what a branch's remote names stand for now."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from kilnline.config.runtime import Runtime
from kilnline.core import hub
from kilnline.core.errors import KilnlineError
from kilnline.core.hashes import remembering
from kilnline.core.locations import STATE, HubDataset, hub_dataset, hub_model, origin
from kilnline.project.branch import STAGES, Branch
from kilnline.project.dependencies import (
    SERVER,
    URLS,
    Remote,
    abridged,
    absent_paths,
    hub_model_files,
    remote_names,
    stage_code,
    stage_params,
)
from kilnline.project.fingerprint import digest
from kilnline.project.pins import Pin, Pins, read_pins, write_pins

# A named run has no folder that outlives it, so the project remembers each name's last pin.
_LAST_PINS = STATE / "pins"
_answers: ContextVar[dict[Any, Any] | None] = ContextVar("answers", default=None)

Say = Callable[[str], None]


def _to_stderr(note: str) -> None:
    print(note, file=sys.stderr, flush=True)


@contextmanager
def asking_once() -> Iterator[None]:
    """Within this block a name gets one answer, for all branches and all runs of a sweep."""
    if _answers.get() is not None:
        yield
        return
    _answers.set({})
    try:
        yield
    finally:
        _answers.set(None)


def current_pins(
    branch: Branch[Any], runtime: Runtime, say: Say = _to_stderr, *, remember: bool = True
) -> Pins:
    """Ask about every remote name of the branch.

    A command that fetches nothing must not `remember`, or an offline run would miss the files.
    """
    resolver = _Resolver(branch, runtime, say, remember)
    remotes = dict.fromkeys(remote for stage in STAGES for remote in remote_names(branch, stage))
    return {remote.name: resolver.resolve(remote) for remote in remotes}


def stage_pins(branch: Branch[Any], stage: str, runtime: Runtime) -> Pins:
    """The stored pins. A stage that starts without `link` asks about the names that have none."""
    resolver = _Resolver(branch, runtime, _to_stderr)
    pins = read_pins(branch.paths.pins)
    for remote in remote_names(branch, stage):
        pin = pins.get(remote.name)
        if pin is None or pin.chosen_by != resolver.chosen_by(remote):
            pins[remote.name] = resolver.resolve(remote)
    return pins


@contextmanager
def reading_pinned(branch: Branch[Any], stage: str, pins: Pins) -> Iterator[None]:
    """Within this block, the stage's Hub names stand for their pinned commits."""
    commits = {
        _repository(remote): pins[remote.name].commit
        for remote in remote_names(branch, stage)
        if remote.kind in (hub.MODEL, hub.DATASET)
    }
    with hub.reading_at(commits):
        yield


@dataclass(frozen=True)
class _Resolver:
    branch: Branch[Any]
    runtime: Runtime
    say: Say
    remember: bool = True

    def resolve(self, remote: Remote) -> Pin:
        question = digest([self.branch.name, remote.name, self.chosen_by(remote)])
        memory = origin() / _LAST_PINS / f"{question}.json"
        own = read_pins(self.branch.paths.pins).get(remote.name)
        remembered = read_pins(memory).get(remote.name)
        # A snapshot starts with the workspace's pin, which may be older than the last named run's.
        is_workspace = self.branch.paths.root.resolve() == origin().resolve()
        last = (own or remembered) if is_workspace else (remembered or own)
        if remote.kind == SERVER:
            pin = self._ask_server(remote, last)
        elif remote.kind == URLS:
            pin = self._ask_urls(remote, last)
        else:
            pin = self._ask_hub(remote, last)
        if self.remember:
            write_pins(memory, {remote.name: pin})
        return pin

    def chosen_by(self, remote: Remote) -> str:
        if remote.kind == hub.MODEL:
            return ""
        return digest(stage_params(self.branch, "ingest"))

    def _ask_hub(self, remote: Remote, last: Pin | None) -> Pin:
        repository = _repository(remote)
        # Without a pin, a model in the Hub's own cache still lets the run go on.
        cached = None if last else hub.cached_commit(repository)
        has_fallback = bool(last or cached)
        try:
            newest = _once(repository, lambda: hub.newest_commit(repository, hurry=has_fallback))
        except hub.Unreachable as error:
            if cached:
                last = Pin(cached, hub_model_files(hub.cached_files(repository, cached)), "")
            if last is None:
                raise
            self.say(
                f"{remote.key}: the Hub cannot be reached ({error.reason}), so {remote.name} keeps "
                f"its last commit, {last.commit}."
            )
            return last
        chosen_by = self.chosen_by(remote)
        if last and last.commit == newest and last.chosen_by == chosen_by:
            return last
        absent = absent_paths(self.branch, "ingest")
        files = self._files_read(remote, repository._replace(revision=newest))
        if last is None:
            return Pin(newest, files, chosen_by)
        if files == last.files:
            # Downloads, shards and checkpoints are filed by commit, so the old one stays in use.
            is_there = last.commit == newest or hub.has_commit(repository, last.commit)
            return Pin(last.commit if is_there else newest, files, chosen_by)
        if absent and remote.kind == hub.DATASET:
            self.say(
                f"{remote.key}: {remote.name} has new data, at commit {newest}. It is not read, "
                f"since {', '.join(absent.values())} is absent here. Put that data there."
            )
            return last
        if last.commit != newest:
            self.say(f"{remote.key}: {remote.name} has moved to commit {newest}.")
        return Pin(newest, files, chosen_by)

    def _files_read(self, remote: Remote, repository: hub.Repository) -> dict[str, str]:
        """A commit never changes, so it is listed only once."""

        def listed() -> str:
            if remote.kind == hub.MODEL:
                return json.dumps(hub_model_files(hub.list_files(repository)))
            dataset = HubDataset(repository.name, repository.revision)
            hub_files = self.branch.kind.hub_files
            if hub_files is None:
                raise KilnlineError(f"{remote.key}: this branch cannot read the Hub. Give a path.")
            files = hub_files(dataset, remote.name, self.branch.settings)
            return json.dumps(abridged("*", files))

        method = json.dumps(stage_code(self.branch, "ingest"))
        question = json.dumps([remote.name, repository, self.chosen_by(remote)])
        with remembering(method.encode()) as answer:
            return json.loads(answer(question.encode(), listed))

    def _ask_server(self, remote: Remote, last: Pin | None) -> Pin:
        chosen_by = self.chosen_by(remote)
        server = self.branch.server
        assert server is not None
        hurry = last is not None
        try:
            found = _once((remote.name, chosen_by), lambda: server.sample(self.runtime, hurry))
        except KilnlineError as error:
            if last is None:
                raise
            self.say(f"{error} Until then, it counts as unchanged.")
            return last
        if found is None:
            self.say(
                f"{remote.key}: {remote.name} does not repeat its episodes, so a change to it "
                f"cannot be seen. After one, run `dvc repro -f ingest@{self.branch.name}`."
            )
        return Pin("", {"episodes": digest(found)}, chosen_by)

    def _ask_urls(self, remote: Remote, last: Pin | None) -> Pin:
        """Pin each listed file's ETag. A file that cannot be asked about keeps its last one."""
        from kilnline.project.etags import UNVERSIONED, ask_versions  # httpx is slow to import

        table = self.branch.url_list
        assert table is not None
        known = last.files if last else {}
        hashes, failures = _once(tuple(table.urls), lambda: ask_versions(table.urls, known))
        for address, error in failures.items():
            if address not in known:
                raise KilnlineError(f"{remote.name}: {error}")
        if failures:
            self.say(
                f"{remote.key}: {len(failures):,} URLs of {remote.name} cannot be checked, so they "
                f"count as unchanged. {next(iter(failures.values()))}"
            )
        unversioned = [address for address in hashes if hashes[address] == UNVERSIONED]
        if unversioned:
            self.say(
                f"{remote.key}: {len(unversioned):,} URLs, such as {unversioned[0]}, come without "
                "an ETag or a date, so a change to them cannot be seen. After one, run "
                f"`dvc repro -f ingest@{self.branch.name}`."
            )
        files = {address: hashes.get(address) or known[address] for address in sorted(table.urls)}
        return Pin("", files, self.chosen_by(remote))


def _repository(remote: Remote) -> hub.Repository:
    if remote.kind == hub.MODEL:
        return hub.Repository(hub.MODEL, *hub_model(remote.name))
    dataset = hub_dataset(remote.name)
    assert dataset is not None
    return hub.Repository(hub.DATASET, *dataset)


def _once(question: Any, ask: Callable[[], Any]) -> Any:
    """A failure is an answer too, or the runs of a sweep could get different commits."""
    answers = _answers.get()
    if answers is None:
        return ask()
    if question not in answers:
        try:
            answers[question] = ask()
        except KilnlineError as error:
            answers[question] = error
    if isinstance(answers[question], KilnlineError):
        raise answers[question]
    return answers[question]
