"""A grid of overrides, each with one seed or several, run one after another and stored."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from kilnline.core.advice import flag_or_field
from kilnline.core.errors import KilnlineError
from kilnline.core.formats import Format
from kilnline.core.yaml_files import split_yaml_list
from kilnline.project.params import Params, load_params
from kilnline.project.remotes import asking_once
from kilnline.runs.executor import Log, warm_up
from kilnline.runs.locks import is_held, project_lock
from kilnline.runs.records import RUNS, SWEEPS, check_name, check_spelling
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
from kilnline.runs.sweep_plan import (
    PLAN_FILE,
    StoredPlan,
    command_of,
    inputs_digest,
    plan_file,
    read_plan,
)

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
        """Return a branch's groups of seeds, best first."""
        return grouped([result for result in self.results if result.branch == branch])


@dataclass(frozen=True)
class _Planned:
    request: Request
    values: dict[str, str]
    group: str


def expand(grid: Sequence[str]) -> list[dict[str, str]]:
    """Return every combination of axes written as `KEY=VALUE,VALUE`."""
    axes: dict[str, list[str]] = {}
    for axis in grid:
        key, _, text = (part.strip() for part in axis.partition("="))
        if key in axes:
            raise KilnlineError(f"{key} is in the grid twice. List its values once.")
        axes[key] = split_yaml_list(f"[{text}]")  # a value may be a list, or hold a quoted comma
        if not axes[key]:
            raise KilnlineError(f"{axis!r}: write KEY=VALUE,VALUE, as in text.train.lr=0.01,0.02.")
    points = list(itertools.islice(itertools.product(*axes.values()), MAX_RUNS + 1))
    if not axes or len(points) > MAX_RUNS:
        raise KilnlineError(f"grid: give at least one KEY=VALUE,VALUE and at most {MAX_RUNS} runs.")
    return [dict(zip(axes, point, strict=True)) for point in points]


def unfinished_name(
    root: Path, base: Request, points: Sequence[dict[str, str]], seeds: int, wish: str = ""
) -> str | None:
    """Name the sweep that this command left unfinished, if there is one that can go on.

    Of several, the one named `wish` comes first, and then the newest.
    """
    files = (root / SWEEPS).glob(f"*/{PLAN_FILE}")
    for file in sorted(files, key=lambda file: (file.parent.name != wish, -file.stat().st_mtime)):
        name = file.parent.name
        stored = read_plan(root, name, command_of(base, points, seeds))
        if stored is None or is_held(root, f"the sweep {name}"):
            continue
        requests = [run.request for run in _plan(root, replace(base, name=name), points, seeds)]
        kept = [request for request in requests if stored.is_kept(root, request)]
        if all(stored.is_current(root, request) for request in kept):
            return name
    return None


def run_sweep(
    root: Path,
    base: Request,
    points: Sequence[dict[str, str]],
    seeds: int,
    execute: Callable[[Run], Path],
    log: Log,
) -> Sweep:
    """Make a run for each point and seed, one at a time so that their speeds can be compared.

    The point {} only repeats `base`.
    If the same command left this sweep unfinished, only the runs that it has not kept are made.
    """
    plan = _plan(root, base, points, seeds)
    command = command_of(base, points, seeds)
    warm_up()
    check_spelling(base.name)
    with ExitStack() as stack:
        stack.enter_context(project_lock(root, f"the sweep {base.name}", log))
        stack.enter_context(asking_once())  # so that kept and new runs are held to one commit
        stored = read_plan(root, base.name, command)
        kept = [planned for planned in plan if stored and stored.is_kept(root, planned.request)]
        left = [planned for planned in plan if planned not in kept]
        if stored is None:
            _check_name(root, base.name)
        for planned in left:
            check(root, planned.request)
        if stored and kept:
            _require_current(root, base.name, stored, kept)
            log(f"resuming the sweep {base.name}, which has {len(kept)} of its {len(plan)} runs")

        # All snapshots come first, so that an edit during the sweep cannot skew the ranking.
        runs = []
        cleanups = []  # one for each run, which frees its snapshot as soon as it has ended
        for planned in left:
            cleanup = stack.enter_context(ExitStack())
            runs.append(cleanup.enter_context(prepare(root, planned.request, log)))
            cleanups.append(cleanup)
        for run, following in itertools.pairwise(runs):
            run.executor.successor = following.executor
        inputs = dict(stored.inputs) if stored else {}
        inputs |= {run.request.name: inputs_digest(run) for run in runs}
        StoredPlan(command, inputs).write(root, base.name)
        (root / SWEEPS / base.name / SWEEP_PAGE).unlink(missing_ok=True)

        results: dict[str, list[Result]] = {planned.request.name: [] for planned in plan}
        for planned in kept:
            name = planned.request.name
            blanks = _blanks(planned, load_params(root, planned.request.overrides))
            results[name] = [measured(blank, root / RUNS / name) for blank in blanks]
        for planned, run, cleanup in zip(left, runs, cleanups, strict=True):
            name = run.request.name
            number = plan.index(planned) + 1
            log(f"run {name} ({number} of {len(plan)}): {' '.join(run.request.overrides)}")
            blanks = _blanks(planned, run.params)
            try:
                with cleanup:
                    folder = execute(run)
                results[name] = [measured(blank, folder) for blank in blanks]
            except KilnlineError as error:
                results[name] = [replace(blank, error=str(error)) for blank in blanks]
            _store(root, base, results)  # each time, so that a stopped sweep keeps what it has
        sweep = _store(root, base, results)
        if not any(result.error for result in sweep.results):
            plan_file(root, base.name).unlink()
    return sweep


def _require_current(root: Path, name: str, stored: StoredPlan, kept: list[_Planned]) -> None:
    for planned in kept:
        if not stored.is_current(root, planned.request):
            raise KilnlineError(
                f"the sweep {name} cannot resume: the params, code or data of its run "
                f"{planned.request.name} have changed, so new runs would not compare with it. "
                "Undo the change, or choose another name; what is still valid is cached."
            )


def _blanks(planned: _Planned, params: Params) -> list[Result]:
    """Return a result for each branch of a run, as yet without scores."""
    run = planned.request.name
    return [
        Result(run, name, planned.values, group=planned.group, seed=branch.settings.train.seed)
        for name, branch in params.branches.items()
    ]


def _store(root: Path, base: Request, results: dict[str, list[Result]]) -> Sweep:
    """Write the sweep. `results` has an entry for each planned run, empty until it has ended."""
    known = [result for of_run in results.values() for result in of_run]
    sweep = Sweep(base.name, list(base.overrides), ranked(known), len(results))
    write_sweep(root, sweep)
    return sweep


def _plan(
    root: Path, base: Request, points: Sequence[dict[str, str]], seeds: int
) -> list[_Planned]:
    """List runs NAME-1, NAME-2 and so on. With seeds, those are groups of NAME-1-seed0 etc."""
    if not 1 <= seeds <= MAX_RUNS // len(points):
        raise KilnlineError(
            f"seeds: found {seeds}. Give 1 to {MAX_RUNS // len(points)}, as a sweep has at most "
            f"{MAX_RUNS} runs."
        )
    seed_key = next(filter(is_seed_key, points[0]), None)
    if seed_key and seeds > 1:
        fix = flag_or_field(
            flag="Leave out that or --seeds.", field="Remove it, or set seeds to 1."
        )
        raise KilnlineError(f"the grid lists {seed_key} already. {fix}")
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
        repeats = _with_seeds(root, replace(base, name=name, overrides=overrides), seeds)
        plan += [_Planned(request, point, group) for request in repeats]
    return plan


def _with_seeds(root: Path, request: Request, seeds: int) -> list[Request]:
    """Repeat a request, counting up from the seeds in params so that a plain run is the first."""
    branches = load_params(root, request.overrides).branches
    repeats = []
    for offset in range(seeds):
        by_branch = {name: branch.settings.train.seed + offset for name, branch in branches.items()}
        name = f"{request.name}-seed{next(iter(by_branch.values()))}"
        overrides = [f"{branch}.train.seed={seed}" for branch, seed in by_branch.items()]
        repeats.append(replace(request, name=name, overrides=(*request.overrides, *overrides)))
    return repeats


def _check_name(root: Path, name: str) -> None:
    """Refuse a name that a sweep has. One whose runs were all deleted gives up its name."""
    file = root / SWEEPS / name / SWEEP_FILE
    if file.exists() and any(kept_folder(root, run) for run in read_sweep(file).results):
        request = flag_or_field(flag="command", field="parameters")
        is_unfinished = plan_file(root, name).exists()
        fix = f"Repeat its {request} to resume it, choose" if is_unfinished else "Choose"
        raise KilnlineError(
            f"a sweep named {name} exists. {fix} another name, or delete its runs from {RUNS}."
        )


def require_success(results: Sequence[Result]) -> None:
    if failed := {result.run: result.error for result in results if result.error}:
        reasons = "".join(f"\n  {run}: {error}" for run, error in failed.items())
        raise KilnlineError(f"{len(failed)} of the sweep's runs failed:{reasons}")


def write_sweep(root: Path, sweep: Sweep) -> None:
    SWEEP.write(root / SWEEPS / sweep.name / SWEEP_FILE, asdict(sweep))


def read_sweep(file: Path) -> Sweep:
    """Read a stored sweep, which its folder names, or what `kilnline sweep --json` printed."""
    stored = SWEEP.read(file)
    keys = [field.name for field in fields(Result)]
    try:
        results = [
            Result(**{key: entry[key] for key in keys if key in entry})
            for entry in stored["results"]
        ]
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
    """Find a sweep by its name, folder or file. A group's name gives a sweep of that group."""
    for file in (root / SWEEPS / name / SWEEP_FILE, Path(name, SWEEP_FILE)):
        if file.is_file():
            return read_sweep(file)
    if name.endswith(".json") and Path(name).is_file():
        printed = read_sweep(Path(name))
        return replace(printed, results=[_completed(root, result) for result in printed.results])
    owner = root / SWEEPS / name.rpartition("-")[0] / SWEEP_FILE
    if owner.is_file():
        sweep = read_sweep(owner)
        if own := [result for result in sweep.results if result.group == name]:
            return Sweep(name, sweep.overrides, own, len({result.run for result in own}))
    return None


def _completed(root: Path, result: Result) -> Result:
    """Fill in the weights and tokens that release 0.1 did not print, from the kept run."""
    folder = kept_folder(root, result)
    if folder is None or result.finished:
        return result
    found = measured(result, folder)
    return found if found.value == result.value else replace(result, finished="before that run")
