"""The page of runs and the pages that it leads to, in Chromium, behind the server's own guard."""

import http.client
import re
import shlex
import shutil
import socket
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlparse

import pytest
import uvicorn
from starlette.applications import Starlette

from flows.access import Guard, Secret
from flows.pages import add_pages
from kilnline.cli.main import main
from kilnline.compare.overview import overview
from kilnline.compare.ranking import rank, ranking_text
from kilnline.compare.sweep_page import keep_page
from kilnline.core.files import read_json, write_json, write_text
from kilnline.report.curves import colour_of, told_apart
from kilnline.runs.summaries import SUMMARIES_FILE
from kilnline.runs.sweep import find_sweep
from kilnline.scoring.evaluation import Headline
from kilnline.scoring.rounding import decimals_for
from tests.browser import PHONE, chromium, opened
from tests.test_sweeps import STORED, keep_run, keep_sweep

ODD_NAME = "a <b>\"é' &#?%20 ..x"  # a run's folder can be renamed to anything
ODD_VALUE = "</td><img src=x onerror=alert(1)> \"' 日本"
SECRET = Secret("kilnline:test")


def edit(file, change):
    stored = read_json(file)
    change(stored)
    write_json(file, stored)


def add_report(kept, branch="text"):
    write_text(kept / f"reports/{branch}/index.html", f"<link rel=icon href=data:,><h1>{branch}")


def on_other_data(evaluation):
    for item in evaluation["items"]:
        item["id"] += "-new"


def keep_chain(root):
    """A run with the branches base and tuned, which stopped before it scored the second."""
    kept = keep_run(root, "chain", [], 2.7)
    for folder in ("data", "reports"):
        shutil.copytree(kept / folder / "text", kept / folder / "base")
        (kept / folder / "text").rename(kept / folder / "tuned")
    shutil.rmtree(kept / "data/tuned/evaluation")
    params = "preset: smoke\nbranches: [base, tuned]\nbase: {kind: text}\n"
    write_text(kept / "params.yaml", params + "tuned: {kind: text, model: {checkpoint: base}}\n")
    write_text(kept / "run.json", (kept / "run.json").read_text().replace("text", "base"))
    edit(kept / "run.json", lambda record: record.update(branches=["base", "tuned"]))
    add_report(kept, "base")


def keep_everything(root):
    """Keep runs of every sort. The last two nights were scored on other, easier data."""
    write_text(root / "params.yaml", "preset: smoke\nbranches: [text]\ntext: {train: {seed: 0}}\n")
    runs = root / ".kilnline/runs"
    keep_sweep(root, "base", [], lambda seed: [3 + seed / 50], (0, 1, 2))
    rates = ["text.train.lr=0.01,0.02"]
    keep_sweep(root, "rates", rates, lambda lr, seed: [3 - 50 * lr + seed / 50], (0, 1))
    add_report(runs / "rates-2-seed0")
    keep_page(root, rank(root, find_sweep(root, "rates")))
    add_report(keep_run(root, "base", ["text.train.lr=0.5"], 9.0))  # named like a group
    odd = keep_run(root, "odd", ["text.source='{}'".format(ODD_VALUE.replace("'", "''"))], 2.2)
    add_report(odd.rename(runs / ODD_NAME))
    keep_chain(root)
    for night, score in enumerate([2.6, 2.4, 1.2, 1.1], 1):
        kept = keep_run(root, f"night-{night}", [], score)
        when = {"finished": f"2026-02-0{night}T02:00:00+00:00", "deployment": "pipeline/nightly"}
        write_json(kept / "run.json", read_json(kept / "run.json") | when)
        if night > 2:
            edit(kept / "data/text/evaluation/evaluation.json", on_other_data)
    shutil.copytree(STORED / "0.1/run", runs / "release-0.1")
    edit(runs / "release-0.1/run.json", lambda record: record.update(finished="2025-01-01T00:00Z"))
    (keep_run(root, "cut", [], 1.0) / "data/text/evaluation/evaluation.json").write_text("{")
    edit(keep_run(root, "shapeless", [], 1.0) / "run.json", lambda run: run.update(branches=3))
    write_text(root / ".kilnline/sweeps/torn/sweep.json", "")
    (runs / "unrecorded").mkdir()
    add_report(keep_run(root, ".unfinished", [], 1.0))


@contextmanager
def serving(root):
    """The pages and their guard as `kilnline serve` mounts them, without Prefect."""
    app = Starlette()
    add_pages(app, root)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = uvicorn.Server(uvicorn.Config(Guard(app, SECRET, port), log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    keep_everything(root)
    return root


@pytest.fixture(scope="module")
def address(root):
    with serving(root) as address:
        yield address


def names(page):
    return page.locator("#runs tbody tr:visible .name b").all_text_contents()


def row(page, name, kind="run"):
    named = page.locator(".name").get_by_text(name, exact=True)
    return page.locator(f"#runs tr.{kind}", has=named).first


def tick(page, runs=(), groups=()):
    if page.is_visible("#clear"):
        page.click("#clear")
    for name in runs:
        row(page, name).get_by_role("checkbox").check()
    for name in groups:
        row(page, name, "group-of-seeds").get_by_role("checkbox").check()


def colour(locator):
    return re.search(r"series-\d", locator.get_attribute("class"))[0]


def legend(page):
    return page.locator(".chart", has_text="Training loss").locator(".legend li")


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    return page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


@pytest.mark.slow
def test_a_reader_sorts_filters_ticks_and_follows_the_links(address):
    faults = []
    with chromium() as browser:
        page = browser.new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto(SECRET.runs_link(address))
        page.wait_for_url(f"{address}/kilnline/")

        assert names(page)[:4] == ["night-4", "night-3", "night-2", "night-1"]
        assert names(page)[-3:] == ["release-0.1", "torn", "unrecorded"]
        assert ".unfinished" not in names(page)
        assert row(page, "night-1").locator(".changes").inner_text() == ""
        assert f"text.source={ODD_VALUE}" in row(page, ODD_NAME).inner_text()
        assert "3.02 ± 0.02" in row(page, "base", "group-of-seeds").inner_text()
        assert "best 2.01" in row(page, "rates", "sweep").inner_text()
        assert "1.065" in row(page, "release-0.1").inner_text()
        assert "evaluation.json is damaged" in row(page, "cut").inner_text()

        trend = page.locator(".chart", has_text="pipeline/nightly")
        assert trend.locator("polyline").count() == 2
        assert trend.locator(".plot .break").count() == 1
        trend.locator(".plot").hover(position={"x": 1, "y": 20})
        assert trend.locator("output").all_inner_texts() == ["2026-02-01 02:00", "2.6"]

        # Whichever way they are sorted, the scores of the newer held-out data stay together.
        page.fill("#filter", "NIGHT text")
        page.get_by_role("button", name="score").click()
        assert names(page) == ["night-4", "night-3", "night-2", "night-1"]
        page.get_by_role("button", name="score").click()
        assert names(page) == ["night-3", "night-4", "night-1", "night-2"]
        assert page.locator(".starts-set:visible .name b").all_inner_texts() == ["night-1"]
        page.fill("#filter", "lr=0.02")
        page.get_by_role("button", name="name").click()
        assert names(page) == ["rates-2", "rates-2-seed0", "rates-2-seed1"]
        page.fill("#filter", "")
        page.select_option("#kind", label="groups of seeds")
        assert names(page) == ["base", "rates-1", "rates-2"]
        page.select_option("#kind", label="all rows")
        colours = {
            ODD_NAME: colour(row(page, ODD_NAME).locator(".swatch")),
            "rates-2": colour(row(page, "rates-2", "group-of-seeds").locator(".swatch")),
        }

        tick(page, [ODD_NAME, "base"])
        page.get_by_role("link", name="Show their diff").click()
        assert page.inner_text("h1") == f"From base (a) to {ODD_NAME} (b)"
        assert "went from 9 to 2.2" in page.inner_text(".answer")
        assert colour(legend(page).last) == colours[ODD_NAME]
        page.get_by_role("link", name=f"The text report of {ODD_NAME}").click()
        assert f"/runs/{ODD_NAME}/" in unquote(page.url) and page.inner_text("h1") == "text"

        page.goto(f"{address}/kilnline")
        tick(page, groups=["rates-2", "base"])
        page.get_by_role("link", name="Show their diff").click()
        assert page.inner_text(".answer").startswith("rates-2 is better than base")
        page.get_by_role("link", name="The ranking of rates").click()
        assert colour(legend(page).last) == colours["rates-2"]
        page.get_by_role("link", name="rates-2", exact=True).click()
        assert page.url.endswith("/runs/rates-2-seed0/reports/text/index.html")

        page.goto(f"{address}/kilnline/")
        assert fits_a_phone(page)
        tick(page, [ODD_NAME, "night-4", "chain"], ["rates-2"])
        assert page.locator("#runs :checked").count() == 5  # both of the chain's branches
        page.get_by_role("link", name="Show their curves").click()
        lines = page.locator("section", has=page.get_by_role("heading", name="text"))
        assert legend(lines).all_inner_texts() == ["rates-2", ODD_NAME, "night-4"]
        assert [colour(legend(lines).nth(at)) for at in (1, 0)] == list(colours.values())
        assert "not scored on the same held-out data" in lines.inner_text()
        assert fits_a_phone(page)
        page.get_by_role("link", name="All runs").click()
        tick(page, ["chain", "release-0.1"])
        page.get_by_role("link", name="Show their diff").click()
        assert "have no branch in common" in page.inner_text(".answer")
    assert not faults


def fetch(address, path, signed_in=True):
    """Ask for a path exactly as it is written, which a browser would tidy first."""
    connection = http.client.HTTPConnection(urlparse(address).netloc)
    headers = {"Authorization": f"Basic {SECRET.encoded}"} if signed_in else {}
    connection.request("GET", f"/kilnline{path}", headers=headers)
    with connection.getresponse() as response:
        answer = response.status, response.read().decode()
    connection.close()
    return answer


def test_requests_reach_only_the_pages_of_kept_runs(root, address):
    add_report(root / ".kilnline")  # where runs/.. leads
    shutil.copyfile(root / ".kilnline/runs/base/run.json", root / ".kilnline/run.json")
    unwritten = "/sweeps/base/index.html"
    for path in ("/", "/compare?run=base&group=base", unwritten):
        assert fetch(address, path)[0] == 200
        assert fetch(address, path, signed_in=False)[0] == 401
    assert fetch(address, "/?key=wrong", signed_in=False)[0] == 401
    sides = ["..", ".unfinished", "../runs/base", root / ".kilnline/runs/base", "workspace", "HEAD"]
    for path in [
        *(f"/runs/{name}/reports/text/index.html" for name in ("..", "%2e%2e", ".unfinished")),
        *("/runs/%00/reports/text/index.html", "/runs/base/reports/text/metrics.json"),
        *("/runs/base/params.yaml", "/run-summaries.json", "/sweeps/../index.html"),
        *("/sweeps/torn/index.html", "/compare", "/compare?run=base&run=base"),
        *(f"/compare?run=base&run={side}" for side in (*sides, "cut", "%3Ch6%3E")),
    ]:
        status, text = fetch(address, path)
        assert status == 404 and "All runs" in text and "<h6>" not in text, path


@pytest.mark.slow
def test_the_file_has_the_same_table_and_gives_the_command_for_a_diff(root, monkeypatch, capsys):
    monkeypatch.chdir(root)
    assert main(["runs", "--html", "else where/runs.html"]) == 0
    with opened(root / "else where/runs.html") as page:
        assert names(page) == [entry.name for entry in overview(root).entries]
        link = row(page, ODD_NAME).get_by_role("link").evaluate("(link) => link.pathname")
        assert unquote(link) == f"{root}/.kilnline/runs/{ODD_NAME}/reports/text/index.html"
        tick(page, [ODD_NAME], ["base"])
        command = page.inner_text("#command")
    assert main(shlex.split(command)[1:]) == 0
    said = capsys.readouterr().out
    assert f"{ODD_NAME} looks better than base" in said
    assert "went from 3.02 to 2.2" in said  # the group's mean, and not the run named base


def test_the_list_follows_the_files_and_not_its_cache(tmp_path):
    def listed():
        return {
            entry.name: (entry.scores and entry.scores.mean("value"), entry.changes, entry.remark)
            for entry in overview(tmp_path).entries
        }

    assert listed() == {}
    keep_sweep(tmp_path, "pair", [], lambda seed: [1.0 + seed], (0, 1))
    kept = keep_run(tmp_path, "lone", ["text.train.lr=0.5"], 3.0)
    assert listed()["lone"] == (3.0, {"text.train.lr": "0.5"}, "")  # without a params.yaml
    project = "text: {train: {seed: 0, lr: 0.5, steps: 9}}\nphysics: {source: x}\nruntime: {a: 1}"
    write_text(tmp_path / "params.yaml", f"preset: smoke\nbranches: [text]\n{project}")
    evaluation = "data/text/evaluation/evaluation.json"
    edit(kept / evaluation, lambda stored: stored["headline"].update(value=4.25))
    assert listed()["lone"] == (4.25, {"text.train.steps": "auto"}, "")
    assert listed()["pair"][::2] == (1.5, "2 seeds")
    edit(kept.with_name("pair-seed0") / evaluation, on_other_data)
    assert listed()["pair"][0] is None
    shutil.rmtree(kept.with_name("pair-seed0"))
    kept.rename(kept.with_name("pair-seed0"))
    before = listed()
    assert before["pair"][::2] == (2.0, "1 of 2 seeds") and "lone" not in before
    (tmp_path / SUMMARIES_FILE).write_text("[")
    assert listed() == before


def test_a_row_shows_the_params_of_its_branch_and_of_the_one_that_it_starts_from(root):
    rows = {entry.branch: entry for entry in overview(root).entries if entry.name == "chain"}
    assert list(rows["base"].changes) == ["branches", "base.kind"]
    assert list(rows["tuned"].changes)[1:] == ["base.kind", "tuned.kind", "tuned.model.checkpoint"]
    assert rows["base"].scores.mean("value") == 2.7 and rows["tuned"].scores is None


def test_a_published_ranking_links_the_runs_that_have_a_report(root):
    ranking = rank(root, find_sweep(root, "rates"))
    text = ranking_text(ranking, "markdown", "/kilnline")
    assert "| [rates-2](/kilnline/runs/rates-2-seed0/reports/text/index.html) |" in text
    assert "| rates-1 |" in text and "](" not in ranking_text(ranking, "markdown")


def test_a_sweeps_rows_differ_in_colour_and_equal_colours_in_their_dashes():
    assert len({colour_of(f"rates-{number}") for number in range(1, 9)}) == 8
    assert told_apart([3, 5, 3, 3]) == [3, 5, 11, 19]


@pytest.mark.parametrize(
    ("value", "bounds", "text"),
    [
        (2.42243, (2.246, 2.543), "2.42"),
        (1.79123, (1.781, 1.802), "1.791"),
        (3.2, (1.15, 13.11), "3"),
        (-0.37512, (-0.9, 0.2), "-0.4"),
        (0.0024, (0.0021, 0.0028), "0.0024"),
        (32.36575, (32.36575, 32.36575), "32.4"),
        (0.0, (None, None), "0.00"),
    ],
)
def test_a_headline_is_rounded_as_its_interval_allows(value, bounds, text):
    assert Headline("score", value, True, decimals_for(value, *bounds)).text == text
