"""What kept runs scored and cost, alone and in groups of seeds."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kilnline.config.schema import dotted, spelt
from kilnline.core.files import read_json
from kilnline.core.yaml_files import parse_yaml
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.project.layout import Layout
from kilnline.runs.records import RUN_FILE, RUNS, read_record
from kilnline.scoring.evaluation import EVALUATION_FILE, read_evaluation
from kilnline.scoring.held_out import held_out_id


@dataclass(frozen=True)
class Result:
    """One branch of one run."""

    run: str
    branch: str
    values: dict[str, str]  # the grid's keys, with values as they were typed
    error: str | None = None
    rank: int | None = None
    metric: str | None = None
    value: float | None = None
    lower_is_better: bool | None = None
    tokens_per_second: int | None = None
    train_seconds: float | None = None
    extra: dict[str, float] = field(default_factory=dict)  # the user's own metrics
    group: str | None = None  # names the runs that differ only in their seed
    seed: int | None = None
    finished: str | None = None  # tells this run from a later one that took its name
    weights: int | None = None
    tokens: int | None = None
    flops: float | None = None
    device: str | None = None
    held_out: str | None = None  # names the data that it was scored on


@dataclass(frozen=True)
class Group:
    """One branch of the runs that differ only in their seed."""

    name: str
    branch: str
    values: dict[str, str]
    results: list[Result]

    @property
    def scored(self) -> list[Result]:
        """One run for each seed that has a score. A repeated seed is no further evidence."""
        by_seed: dict[int | str, Result] = {}
        for result in self.results:
            if result.value is not None:
                by_seed[result.run if result.seed is None else result.seed] = result
        return list(by_seed.values())

    @property
    def held_out(self) -> str | None:
        return next((result.held_out for result in self.scored if result.held_out), None)

    @property
    def sd(self) -> float | None:
        scores = [result.value for result in self.scored if result.value is not None]
        return statistics.stdev(scores) if len(scores) > 1 else None

    def mean(self, name: str) -> Any:
        """Return the mean of a field of `Result`, over the scored runs if there are any."""
        return mean_of(getattr(result, name) for result in self.scored or self.results)


def mean_of(values: Iterable[Any]) -> Any:
    """Return the mean of the values that are not None. A mean of whole numbers is rounded."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return round(statistics.mean(known)) if type(known[0]) is int else statistics.fmean(known)


def is_seed_key(key: str) -> bool:
    return key.partition(".")[2] == "train.seed"


def without_seeds(values: dict[str, str]) -> dict[str, str]:
    return {key: text for key, text in values.items() if not is_seed_key(key)}


def varied_settings(groups: Sequence[Group]) -> list[dict[str, str]]:
    """Return each group's values by dotted key.

    A value that is a whole section, such as {hidden: 64, heads: 2}, gives only its keys that vary.
    """
    if not groups:
        return []
    found: list[dict[str, str]] = [{} for _ in groups]
    for axis in groups[0].values:
        typed = [group.values[axis] for group in groups]
        sections = [
            dotted(parse_yaml(text, axis), axis) if text.startswith("{") else {axis: text}
            for text in typed
        ]
        for key in dict.fromkeys(key for section in sections for key in section):
            texts = [spelt(section.get(key)) for section in sections]
            if key == axis or len(set(texts)) > 1:
                for own, text in zip(found, texts, strict=True):
                    own[key] = text
    return found


def measured(result: Result, kept: Path) -> Result:
    """Return the result, filled in with all that the run's folder tells of its branch."""
    paths = Layout(kept, result.branch)
    found: dict[str, Any] = {"finished": read_record(kept).finished}
    if (paths.evaluation / EVALUATION_FILE).exists():
        evaluation = read_evaluation(paths.evaluation)
        headline = evaluation.headline
        found["metric"] = headline.name
        found["value"] = headline.value
        found["extra"] = evaluation.extra
        found["lower_is_better"] = headline.lower_is_better
        found["held_out"] = held_out_id(evaluation)
    if (paths.model / TRAINING_FILE).exists():
        training = TRAINING.read(paths.model / TRAINING_FILE)
        found["weights"] = training["weights"]
        found["tokens"] = training["tokens"]
        found["seed"] = training["params"]["train"].get("seed")
        found["flops"] = float(training.get("flops") or 0) or None
    if (paths.reports / "speed.json").exists():
        speed = read_json(paths.reports / "speed.json")
        found["tokens_per_second"] = speed["tokens_per_second"]
        found["device"] = speed.get("device")
        found["train_seconds"] = speed["seconds"]
    return replace(result, **found)


def run_results(kept: Path) -> list[Result]:
    return [measured(Result(kept.name, branch, {}), kept) for branch in read_record(kept).branches]


def kept_folder(root: Path, result: Result) -> Path | None:
    """Return the run's folder, or None if the run failed, was deleted or was replaced."""
    folder = root / RUNS / result.run
    if result.error or not (folder / RUN_FILE).is_file():
        return None
    return folder if result.finished in (None, read_record(folder).finished) else None


def grouped(results: Sequence[Result]) -> list[Group]:
    """Group one branch's results across seeds, best group first, even if they do not compare."""
    members: dict[str, list[Result]] = {}
    for result in results:
        members.setdefault(result.group or result.run, []).append(result)
    groups = []
    for name, own in members.items():
        own.sort(key=lambda result: result.seed or 0)
        values = own[0].values if own[0].group is None else without_seeds(own[0].values)
        groups.append(Group(name, own[0].branch, values, own))
    return sorted(groups, key=lambda group: _badness(group.mean("value"), group.results))


def ranked(results: Sequence[Result]) -> list[Result]:
    """Rank each branch's results, unless they were scored on different held-out data."""
    found = []
    for branch in dict.fromkeys(result.branch for result in results):
        own = [result for result in results if result.branch == branch]
        if len({result.held_out for result in own if result.held_out}) > 1:
            found += [replace(result, rank=None) for result in own]
            continue
        own.sort(key=lambda result: _badness(result.value, [result]))
        for rank, result in enumerate(own, 1):
            found.append(result if result.value is None else replace(result, rank=rank))
    return found


def _badness(score: float | None, results: Sequence[Result]) -> float:
    """Return a key that sorts the best score first, and a missing one last."""
    if score is None:
        return float("inf")
    return score if any(result.lower_is_better for result in results) else -score
