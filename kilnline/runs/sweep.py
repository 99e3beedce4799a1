"""A grid of overrides, each with one seed or several, run one after another and stored."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import yaml

from kilnline.core.errors import KilnlineError
from kilnline.core.formats import Format
from kilnline.project.params import load_params
from kilnline.runs.executor import Log, warm_up
from kilnline.runs.records import SWEEPS, check_name, check_spelling
from kilnline.runs.request import Request, check
from kilnline.runs.results import (
    Group,
    Result,
    grouped,
    is_seed_key,
    kept_folder,
    measured,
    ranked,
    without_seeds,
)
from kilnline.runs.run import Run, prepare

SWEEP = Format("kilnline-sweep", 1)
SWEEP_FILE = "sweep.json"
SWEEP_PAGE = "index.html"

MAX_RUNS = 200


@dataclass(frozen=True)
class Sweep:
    name: str
    overrides: list[str]  # those of every run
    results: list[Result]
    planned: int  # runs; more than it has, while it goes on or if it was stopped

    @property
    def branches(self) -> list[str]:
        return list(dict.fromkeys(result.branch for result in self.results))

    def groups(self, branch: str) -> list[Group]:
        """Best first."""
        return grouped([result for result in self.results if result.branch == branch])


@dataclass(frozen=True)
class _Planned:
    request: Request
    values: dict[str, str]
    group: str


def expand(grid: Sequence[str]) -> list[dict[str, str]]:
    """Every combination of axes written as `KEY=VALUE,VALUE`."""
    axes: dict[str, list[str]] = {}
    for axis in grid:
        key, _, text = (part.strip() for part in axis.partition("="))
        if key in axes:
            raise KilnlineError(f"{key} is in the grid twice. List its values once.")
        listed = f"[{text}]"
        try:  # split as YAML, so that a value may be a list or hold a quoted comma
            parsed = yaml.compose(listed, yaml.SafeLoader)
            nodes = parsed.value if isinstance(parsed, yaml.SequenceNode) else []
        except (yaml.YAMLError, RecursionError):
            nodes = []
        axes[key] = [listed[node.start_mark.index : node.end_mark.index] for node in nodes]
        if not axes[key]:
            raise KilnlineError(f"{axis!r}: write KEY=VALUE,VALUE, as in text.train.lr=0.01,0.02.")
    points = list(itertools.islice(itertools.product(*axes.values()), MAX_RUNS + 1))
    if not axes or len(points) > MAX_RUNS:
        raise KilnlineError(f"grid: give at least one KEY=VALUE,VALUE and at most {MAX_RUNS} runs.")
    return [dict(zip(axes, point, strict=True)) for point in points]


def run_sweep(
    root: Path,
    base: Request,
    points: Sequence[dict[str, str]],
    seeds: int,
    execute: Callable[[Run], Path],
    log: Log,
) -> Sweep:
    """One run at a time, so that their speeds can be compared. The point {} only repeats `base`."""
    plan = _plan(root, base, points, seeds)
    warm_up()
    for planned in plan:
        check(root, planned.request)
    _check_name(root, base.name)
    results: list[Result] = []
    with ExitStack() as stack:
        # All snapshots come first, so that an edit during the sweep cannot skew the ranking.
        stacks = [stack.enter_context(ExitStack()) for _ in plan]
        runs = [
            own.enter_context(prepare(root, planned.request, log))
            for own, planned in zip(stacks, plan, strict=True)
        ]
        for run, following in itertools.pairwise(runs):
            run.executor.successor = following.executor
        (root / SWEEPS / base.name / SWEEP_PAGE).unlink(missing_ok=True)
        for number, (planned, run, own) in enumerate(zip(plan, runs, stacks, strict=True), 1):
            name = run.request.name
            log(f"run {name} ({number} of {len(plan)}): {' '.join(run.request.overrides)}")
            blanks = [
                Result(name, branch, planned.values, group=planned.group, seed=settings.train.seed)
                for branch, settings in run.params.branches.items()
            ]
            try:
                with own:
                    kept = execute(run)
                results += [measured(blank, kept) for blank in blanks]
            except KilnlineError as error:
                results += [replace(blank, error=str(error)) for blank in blanks]
            sweep = Sweep(base.name, list(base.overrides), ranked(results), len(plan))
            write_sweep(root, sweep)  # each time, so that a stopped sweep keeps what it has
    return sweep


def _plan(
    root: Path, base: Request, points: Sequence[dict[str, str]], seeds: int
) -> list[_Planned]:
    """Runs are NAME-1, NAME-2 and so on. With seeds those are groups, of NAME-1-seed0 and so on."""
    if not 1 <= seeds <= MAX_RUNS // len(points):
        raise KilnlineError(
            f"seeds: found {seeds}. Give 1 to {MAX_RUNS // len(points)}, as a sweep has at most "
            f"{MAX_RUNS} runs."
        )
    seed_key = next(filter(is_seed_key, points[0]), None)
    if seed_key and seeds > 1:
        raise KilnlineError(f"the grid lists {seed_key} already. Leave out that or --seeds.")
    settings = list(dict.fromkeys(tuple(without_seeds(point).items()) for point in points))
    plan = []
    for number, point in enumerate(points, 1):
        name = group = f"{base.name}-{number}" if point else base.name
        overrides = (*base.overrides, *(f"{key}={text}" for key, text in point.items()))
        if seed_key:
            number = settings.index(tuple(without_seeds(point).items())) + 1
            group = f"{base.name}-group{number}" if len(settings) > 1 else base.name
        if seeds == 1:
            plan.append(_Planned(replace(base, name=name, overrides=overrides), point, group))
            continue
        check_name(root, group)  # `kilnline diff` would take a run of that name for the group
        # They count up from the seed in params, so that a run without --seeds is the first.
        branches = load_params(root, overrides).branches
        for more in range(seeds):
            own = {branch: one.train.seed + more for branch, one in branches.items()}
            request = replace(
                base,
                name=f"{name}-seed{next(iter(own.values()))}",
                overrides=(*overrides, *(f"{key}.train.seed={own[key]}" for key in own)),
            )
            plan.append(_Planned(request, point, group))
    return plan


def _check_name(root: Path, name: str) -> None:
    """A sweep whose runs were all deleted gives up its name."""
    check_spelling(name)
    file = root / SWEEPS / name / SWEEP_FILE
    if file.exists() and any(kept_folder(root, one) for one in read_sweep(file).results):
        raise KilnlineError(
            f"a sweep named {name} exists. Choose another name, or delete {SWEEPS / name}."
        )


def require_success(results: Sequence[Result]) -> None:
    if failed := {result.run: result.error for result in results if result.error}:
        reasons = "".join(f"\n  {run}: {error}" for run, error in failed.items())
        raise KilnlineError(f"{len(failed)} of the sweep's runs failed:{reasons}")


def write_sweep(root: Path, sweep: Sweep) -> None:
    SWEEP.write(root / SWEEPS / sweep.name / SWEEP_FILE, asdict(sweep))


def read_sweep(file: Path) -> Sweep:
    """A stored sweep, which its folder names, or what `kilnline sweep --json` printed."""
    stored = SWEEP.read(file)
    names = [one.name for one in fields(Result)]
    try:
        results = [Result(**{k: one[k] for k in names if k in one}) for one in stored["results"]]
    except TypeError:
        results = []
    if not results:
        raise KilnlineError(f"{file} is damaged: it lists no runs. Restore it, or delete it.")
    name = file.resolve().parent.name if file.name == SWEEP_FILE else stored.get("name", file.stem)
    planned = stored.get("planned", len({result.run for result in results}))
    return Sweep(name, stored.get("overrides", []), results, planned)


def list_sweeps(root: Path) -> list[Sweep]:
    return [read_sweep(file) for file in sorted((root / SWEEPS).glob(f"[!.]*/{SWEEP_FILE}"))]


def find_sweep(root: Path, name: str) -> Sweep | None:
    """By its name, folder or file. The name of a group gives a sweep of that group alone."""
    for file in (root / SWEEPS / name / SWEEP_FILE, Path(name, SWEEP_FILE)):
        if file.is_file():
            return read_sweep(file)
    if name.endswith(".json") and Path(name).is_file():
        printed = read_sweep(Path(name))
        return replace(printed, results=[_completed(root, one) for one in printed.results])
    owner = root / SWEEPS / name.rpartition("-")[0] / SWEEP_FILE
    if owner.is_file():
        sweep = read_sweep(owner)
        if own := [result for result in sweep.results if result.group == name]:
            return Sweep(name, sweep.overrides, own, len({result.run for result in own}))
    return None


def _completed(root: Path, result: Result) -> Result:
    """Release 0.1 printed no weights or tokens, but its kept runs know them."""
    folder = kept_folder(root, result)
    if folder is None or result.finished:
        return result
    found = measured(result, folder)
    return found if found.value == result.value else replace(result, finished="before that run")
