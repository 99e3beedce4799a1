"""What the physics model's design choices are worth: `python -m benchmarks.ablations [NAME...]`.

Each variant is a `kilnline run` with other params in a new project, and `kilnline diff` pairs its
errors with the first one's. The runs are small, so that all of them take minutes.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from kilnline.scoring.evaluation import Cell, Table
from kilnline.scoring.tables import markdown_table

# Four training types stand in for unseen ones, so the six held-out types choose nothing.
SET_ASIDE = ("plinko", "seesaw", "projectile", "funnel")
BASE = (
    "preset=smoke",
    "physics.data={train_per_type: 4, random_scenes: 150, tangled_scenes: 150, val_per_type: 3}",
    f"physics.data.set_aside=[{', '.join(SET_ASIDE)}]",
    "physics.tokenizer={codec: impulses, max_scenes: 20, steps_per_scene: 300}",
    "physics.tokenize.block_size=24",
    "physics.train={steps: 600, batch_size: 64}",
    "physics.evaluate={scenes_per_type: 3, long_horizon: 0}",
    "runtime.progress=false",
)
VARIANTS: dict[str, list[str]] = {
    "base": [],
    "seed 1": ["physics.train.seed=1"],
    "1 pass": ["physics.tokenizer.passes=1"],
    "3 passes": ["physics.tokenizer.passes=3"],
    "30 passes": ["physics.tokenizer.passes=30"],
    "no memory of the last frame": ["physics.tokenizer.remember=false"],
    "no tangled scenes": ["physics.data.tangled_scenes=0", "physics.data.random_scenes=300"],
    "only recipes": [
        "physics.data.tangled_scenes=0",
        "physics.data.random_scenes=0",
        "physics.data.train_per_type=19",
    ],
    "the kicks codec": [
        "physics.tokenizer.codec=kicks",
        "physics.tokenize.block_size=64",
        "physics.train.batch_size=24",
    ],
}


def kilnline(folder: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "kilnline", *arguments]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def run_variant(project: Path, name: str) -> Path:
    label = f"variant-{list(VARIANTS).index(name)}"
    options = [word for change in (*BASE, *VARIANTS[name]) for word in ("--set", change)]
    kilnline(project, "run", "--target", "evaluate", "--name", label, *options)
    print(f"ran {name}", file=sys.stderr, flush=True)
    return project / ".kilnline/runs" / label


def ratios(metrics: dict) -> list[Cell]:
    aside = [metrics["by_type"][name] for name in SET_ASIDE]
    rival = min(sum(errors[rule] for errors in aside) for rule in ("copy", "linear", "ballistic"))
    found = [metrics["seen"]["ratio"], sum(errors["model"] for errors in aside) / rival]
    return [f"{ratio:.3f}" for ratio in found]


def compare(project: Path, base: Path, other: Path) -> list[Cell]:
    cells = ratios(json.loads((other / "reports/physics/metrics.json").read_text()))
    if other == base:
        return [*cells, ""]
    differences = json.loads(kilnline(project, "diff", str(base), str(other), "--json"))
    mean = differences["branches"]["physics"]["scores"]["deltas"][0]
    return [*cells, f"{mean['delta']:+.2f} ({mean['low']:+.2f} to {mean['high']:+.2f})"]


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in VARIANTS]:
        sys.exit(f"error: no variant is named {unknown[0]!r}. Choose from {', '.join(VARIANTS)}.")
    names = list(dict.fromkeys(["base", *(names or VARIANTS)]))
    project = Path(tempfile.mkdtemp(prefix="ablations-"))
    print(f"the runs stay in {project}", file=sys.stderr, flush=True)
    kilnline(Path.cwd(), "init", str(project))
    runs = [run_variant(project, name) for name in names]
    rows = [[name, *compare(project, runs[0], run)] for name, run in zip(names, runs, strict=True)]
    columns = ["variant", "seen types", "set aside", "pixels more than the base, all types"]
    print(markdown_table(Table("", columns, rows)))


if __name__ == "__main__":
    main(sys.argv[1:])
