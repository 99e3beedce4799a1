"""The docs' `kilnline` commands: quick ones are run, and those that train are validated."""

import re
import shlex
import shutil

import numpy as np
import pytest

from kilnline.branches.physics.sources.packing import scene_text
from kilnline.cli.main import build_parser, main
from kilnline.project.checks import check_project
from kilnline.project.kinds import KINDS
from kilnline.runs.sweep import expand
from tests.examples import write_examples
from tests.imagery import DATES, write_published, write_site, write_tiff
from tests.odd_files import STORED
from tests.project import ROOT, Project
from tests.scenes import simulated

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ("tuning.md", "scoring.md")  # test_text_recipes.py trains their models too
_ENDLESS_OR_LONG = ("serve", "env-server", "bench")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(pages=tuple(page for page in PAGES if page.name not in RECIPES)):
    for page in pages:
        for block in blocks(page, "sh"):
            joined = block.replace("\\\n", " ").replace("\n    ", " ")
            for line in joined.splitlines():
                if line.startswith("kilnline "):
                    yield shlex.split(line, comments=True)[1:]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """With stored models, and a file for each name that the docs use."""
    root = Project(tmp_path / "project", "branches=[physics, text]").root
    monkeypatch.chdir(root)
    for branch in KINDS:
        shutil.copytree(STORED / branch, root / "data" / branch)
    for side in ("old", "new"):
        shutil.copytree(STORED / "text/export", root / side / "export")
    shutil.copytree(ROOT / "docs", root / "docs")
    write_examples(root)
    (root / "SCENES").mkdir()
    for name in ("SCENE.jsonl", "scene.jsonl", "SCENES/a.jsonl"):
        (root / name).write_text(scene_text(simulated("pinball")))
    shutil.rmtree(root / "data/mae")
    shutil.copytree(STORED.with_name("0.2") / "imagery/mae", root / "data/mae")  # it has a probe
    write_published(root / "ibm-nasa-geospatial/Prithvi-EO-2.0-300M-TL")
    write_site(root / "PATH/SITE", size=16)
    write_site(root / "PATH/WIDE", east=700_000, size=48)
    write_tiff(root / "LABELS/WIDE.tif", np.indices((1, 48, 48), np.uint8)[2] % 2 + 1, east=700_000)
    for name in ("CLOUDY", "IMAGE"):
        shutil.copy(root / f"PATH/SITE/{DATES[0]}.tif", root / f"{name}_2020-06-01.tif")
    shutil.copy(root / f"PATH/SITE/masks/{DATES[1]}.tif", root / "GAPS.tif")
    for name in ("corpus.txt", "choices.jsonl", "WIKITEXT", "NOVELS"):
        (root / name).touch()
    return root


@pytest.mark.slow
def test_the_commands(project, capsys):
    (project / ".git/refs/tags/v1").write_text((project / ".git/refs/heads/main").read_text())
    ran = set()
    for words in sorted(commands(), key=lambda words: words[0] not in ("run", "sweep")):
        words = [re.sub(r"(CLOUDY|IMAGE)\.tif", r"\1_2020-06-01.tif", word) for word in words]
        arguments = build_parser().parse_args(words)
        if words[0] in ("run", "sweep"):
            for point in expand(arguments.grid) if words[0] == "sweep" else [{}]:
                check_project(project, [*arguments.set, *map("=".join, point.items())])
            if not arguments.name:
                continue
            words += ["--target", "link"]  # enough for later commands to find it
        if words[0] == "checkpoints" and words[2:]:  # no run here has trained, so none has any
            assert main(words) == 1 and words[2] in capsys.readouterr().err
            continue
        if words[0] == "generate":
            shutil.copytree(STORED / "text/export", arguments.model, dirs_exist_ok=True)
        if words[0] not in _ENDLESS_OR_LONG:
            assert main(words) == 0, (words, capsys.readouterr().err)
            ran.add(words[0])
    assert ran >= {"predict", "score", "generate", "embed", "reconstruct", "diff", "run", "repair"}


def test_the_python_example(project):
    (example,) = blocks(ROOT / "docs/physics.md", "python")
    exec(example, {})
    assert len((project / "next.jsonl").read_text().splitlines()) == 31


def test_the_params_of_the_experiments_are_a_whole_file(tmp_path, monkeypatch):
    root = Project(tmp_path / "project").root
    (root / "params.yaml").write_text(blocks(ROOT / "docs/experiments.md", "yaml")[0])
    (root / "plays.txt").write_text("To be")
    monkeypatch.chdir(root)
    assert list(check_project(root).branches) == ["text"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
            ]
