"""Pages in real Chromium, chart geometry and the GIF."""

import math
import random
from dataclasses import asdict

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image, ImageColor

from kilnline.core.errors import KilnlineError
from kilnline.core.files import read_json, write_json
from kilnline.export.folder import copy_files, describe_export
from kilnline.lm.settings import LmSettings
from kilnline.project.kinds import KINDS
from kilnline.report.animation import write_gif
from kilnline.report.branch import branch_page, closing_words, expert_loads, overfitting_note
from kilnline.report.branch import write_report as report_stage
from kilnline.report.charts import Figure, Series, as_figure, bar_groups, line_plot
from kilnline.report.page import Section, comparison_page
from kilnline.report.params import in_effect
from kilnline.report.rollouts import view_of
from kilnline.report.terms import explanations
from kilnline.scoring.evaluation import (
    ROLLOUTS,
    ROLLOUTS_FILE,
    Chart,
    Picture,
    Sample,
    Table,
    read_evaluation,
)
from tests.browser import check_page, check_report, opened
from tests.outputs import write_outputs
from tests.project import ROOT

MARKUP = "</script><h6 id='x'>\"a\" & <img src=x> <!-- {{ 1 }} ![b](c) [d](e) | `f` *g*"
FRAMES = 30
STORED = ROOT / "tests/stored/0.1"


def rollout(name="plinko", kind="typical", height=300):
    """A ball flies right and a long box turns by an eighth. The model's ball is still."""

    def poses(speed):
        return [
            [[100 + speed * at, height, 0], [400, 450, math.pi / 4 * at / FRAMES]]
            for at in range(FRAMES + 1)
        ]

    tracks = [("truth", None, 20), ("model", 3.2, 0), ("ballistic", 40.1, 1e12)]
    return {
        **{"type": name, "seen": name == "plinko", "kind": kind, "context": 61, "timestep": 0.0167},
        "bodies": [{"radius": 30.0}, {"width": 240.0, "height": 40.0}],
        "segments": [[0, 50, 800, 50]],
        "pegs": [[600, 150, 20]],
        "joints": [{"body": 0, "anchor": [100, 580]}, {"body": 0, "other": 1}],
        "tracks": [{"name": n, "error": e, "poses": poses(speed)} for n, e, speed in tracks],
    }


def write_report(data, branch, rollouts=(), **outputs):
    write_outputs(data, **outputs)
    Image.new("RGB", (900, 40), "teal").save(data / "evaluation" / "picture.png")
    if rollouts:
        ROLLOUTS.write(data / "evaluation" / ROLLOUTS_FILE, {"rollouts": rollouts})
    copy_files(data / "model", data / "export")
    describe_export(data / "export", branch, data, about="", usage="")
    page = branch_page(data / "evaluation", data / "export")
    (data / "index.html").write_text(page, encoding="utf-8")
    return data / "index.html"


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A report with every part, and markup in every text."""
    scenes = [
        rollout(name, kind, height)
        for name, height in (("plinko", 300), (MARKUP, 200))
        for kind in ("typical", "worst")
    ]
    return write_report(
        tmp_path_factory.mktemp("physics"),
        "physics",
        scenes,
        text=MARKUP,
        logged={MARKUP: 1.0, "expert_load/0/0": 0.75, "expert_load/0/1": 0.25},
        verdict=f"{MARKUP} 1.50",
        tables=[Table(MARKUP, [MARKUP] * 9, [[MARKUP, *range(8)]])],
        charts=[
            Chart(MARKUP, MARKUP, MARKUP, [1, 2], {MARKUP: [1.0, 2.0]}),
            Chart(MARKUP, MARKUP, MARKUP, [MARKUP] * 30, {MARKUP: [1.0] * 30, "b": [-2.0] * 30}),
        ],
        samples=[Sample(MARKUP, f"\n{MARKUP}\n{'w' * 500}")],
        pictures=[Picture(MARKUP, "picture.png")],
    )


@pytest.mark.slow
def test_a_report_with_every_part_works_and_opens_with_the_verdict(marked_up):
    text = check_report(marked_up)
    text = text[text.index(MARKUP) :]  # after the line of contents
    order = [MARKUP, "Rollouts", "Training", "75.0%", "Samples", "Params", "Data"]
    assert sorted(order, key=text.index) == order


def test_markup_stays_text_in_the_page(marked_up):
    with opened(marked_up) as page:
        page.select_option("#type", MARKUP)
        assert page.locator("h6, a:not(nav a)").count() == 0 and page.locator("img").count() == 1
        assert page.text_content("#verdict") == f"{MARKUP} 1.50"
        assert page.text_content("#data .prose") == MARKUP
        assert page.text_content("pre").startswith(f"\n{MARKUP}\n")
        assert "never seen" in page.inner_text("#about")


def test_markup_stays_text_in_the_card(marked_up):
    card = (marked_up.parent / "export" / "README.md").read_text()
    card = ModelCard(card).text
    lines = [token for token in MarkdownIt().enable("table").parse(card) if token.children]
    assert {child.type for line in lines for child in line.children} == {"text"}
    assert sum(line.children[0].content == MARKUP for line in lines) >= 4


def test_the_player_draws_each_thing_where_it_is(marked_up):
    colour_at = """([panel, [left, bottom, width, height], x, y]) => {
        const canvas = document.querySelectorAll("canvas")[panel];
        const scale = canvas.width / width;
        const place = [(x - left) * scale, (bottom + height - y) * scale];
        return [...canvas.getContext("2d").getImageData(...place, 1, 1).data];
    }"""
    with opened(marked_up) as page:

        def seen(panel, x, y):
            return page.evaluate(colour_at, [panel, list(view_of(rollout())), x, y])

        truth, model, empty = seen(0, 700, 300), seen(1, 100, 285), [0, 0, 0, 0]
        assert truth[3] == model[3] == 255 and truth != model
        assert seen(1, 700, 300) == seen(2, 100, 285) == empty
        assert seen(0, 470, 520) == truth and seen(0, 470, 380) == seen(0, 500, 450) == empty
        assert seen(0, 600, 150)[3] == 255 and seen(0, 400, 50)[3] > 0  # a peg and the floor
        assert any(seen(1, x, 500)[3] for x in (98, 100, 102))  # the joint to the anchor
        page.locator("#time").fill("10")
        assert seen(0, 300, 285) == truth and seen(0, 700, 300) == empty


def test_a_page_has_the_same_bytes_in_any_folder(tmp_path):
    first, second = (write_report(tmp_path / name, "physics", [rollout()]) for name in "ab")
    assert first.read_bytes() == second.read_bytes()


def test_newer_rollouts_are_refused(tmp_path):
    write_report(tmp_path, "physics")
    newer = {"format": ROLLOUTS.name, "format_version": ROLLOUTS.version + 1}
    write_json(tmp_path / "evaluation" / ROLLOUTS_FILE, newer)
    with pytest.raises(KilnlineError, match="Upgrade kilnline"):
        branch_page(tmp_path / "evaluation", tmp_path / "export")


def test_a_comparison_overlays_runs_that_logged_at_other_steps(tmp_path):
    losses = {"a": [4.0, None, 2.0, None], "b": [None, 3.0, None, 1.0]}
    charts = [
        Chart("Loss", "step", "loss", [1, 2, 3, 4], losses),
        Chart("Types", "type", "error", ["x", "y"], {"a": [1.0, None], "b": [None, 2.0]}),
        Chart("Nothing", "step", "loss", [], {"a": []}),
    ]
    sections = [Section(MARKUP, [MARKUP], [Table("Params", ["key", "a"], [["lr", None]])], charts)]
    (tmp_path / "diff.html").write_text(comparison_page(MARKUP, sections), encoding="utf-8")
    with opened(tmp_path / "diff.html") as page:
        assert page.inner_text("h1") == MARKUP
        assert page.locator(".plot").first.locator("polyline").count() == 2
        page.locator(".plot").first.hover(position={"x": 2, "y": 50})
        assert page.locator(".legend").first.locator("output").all_inner_texts() == ["4", "-"]
        check_page(page)


def test_any_values_fit_their_plot_in_order():
    rng = random.Random(0)
    for _ in range(500):
        count, offset = rng.randint(1, 9), rng.choice([0, 0, 1, -1e6, 1e12])
        size = 10.0 ** rng.randint(-12, 12)
        draws = [rng.choice([0, size, size * rng.random() ** 9, -size]) for _ in range(count)]
        values = sorted(offset + draw for draw in draws)
        chart = Chart("", "", "", list(range(count)), {"a": values, "gaps": [None] * count})
        plot = line_plot(as_figure(chart))
        [points] = [drawn.line for drawn in plot.drawn if drawn.line]
        assert all(0 <= place <= 100 for point in points for place in point)
        assert [y for _, y in points] == sorted((y for _, y in points), reverse=True)
        for axis in (plot.x, plot.y):
            assert 1 <= len(axis.ticks) == len({tick.label for tick in axis.ticks}) <= 8
            assert all(0 <= tick.place <= 100 for tick in axis.ticks)
        bars = [bar for _, group in bar_groups(chart) for bar in group]
        assert all(0 <= bar.start <= bar.start + bar.length <= 100.01 for bar in bars)


def test_any_positive_values_fit_a_logarithmic_axis():
    rng = random.Random(0)
    for _ in range(500):
        least, span = 10 ** rng.uniform(-9, 20), 10 ** (12 * rng.random() ** 3) - 1
        points = [(x := least * (1 + span * rng.random()), x) for _ in range(rng.randint(1, 4))]
        plot = line_plot(Figure("", "", "", [Series("", 0, dots=points)], log_x=True, log_y=True))
        assert all(0 <= place <= 100 for point in plot.drawn[0].dots for place in point)
        assert 1 <= len(plot.x.ticks) == len({tick.label for tick in plot.x.ticks}) <= 7
        assert all(0 <= tick.place <= 100 for tick in plot.x.ticks)


def test_ticks_of_thousands_are_short_enough_for_a_phone():
    series = Series("", 0, [(5_120, 4.0), (204_800, 3.0)])
    plot = line_plot(Figure("", "", "", [series], log_x=True))
    assert [tick.label for tick in plot.x.ticks] == ["5k", "10k", "20k", "50k", "100k", "200k"]


def test_a_report_says_when_validation_got_worse(marked_up, tmp_path):
    def training(*losses):
        return {"validation": [{"step": 10 * at, "loss": x} for at, x in enumerate(losses, 1)]}

    for fine in ((), (3.0,), (3.0, 3.5, 2.0), (3.0, 2.0, 2.001), (-0.5, -0.9, -0.9)):
        assert overfitting_note("text", training(*fine)) is None
    assert "-0.9 at step 20" in overfitting_note("agent", training(-0.5, -0.9, -0.8))
    for last in (2.5, 2.001):
        kept = overfitting_note("text", training(3.0, 2.0, last) | {"kept_step": 20})
        assert "has the weights of step 20" in kept and "flatters its validation scores" in kept

    assert "Validation got worse" not in marked_up.read_text()
    export = write_report(tmp_path, "text").with_name("export")
    stored = read_json(export / "training.json")
    write_json(export / "training.json", stored | training(3.0, 2.0, 2.2, 2.5) | {"kept_step": 40})
    page = branch_page(tmp_path / "evaluation", export)
    assert "was 2 at step 20, and 2.5 at step 40" in page and "text.train.keep: best" in page
    assert "was 2 at step 20" in closing_words("text", tmp_path / "evaluation", export)


def test_params_describe_the_model_that_was_trained():
    def model(**changes):
        return in_effect({"model": asdict(LmSettings(**changes))})["model"]

    dense = model(size="small", layers=2, options={"intermediate_size": 300})
    assert [dense[key] for key in ("hidden", "mlp", "layers", "heads")] == [256, 300, 2, 4]
    assert "experts" not in dense and model(architecture="moe")["experts"] == 8
    assert model(architecture="ideas:build") == {"architecture": "ideas:build", "options": {}}


@pytest.mark.parametrize("branch", KINDS)
def test_a_report_explains_its_headline_and_every_baseline(branch):
    evaluation = read_evaluation(STORED / branch / "export")
    explained = ", ".join(explanations(branch, evaluation))
    methods = [row[0] for row in evaluation.tables[0].rows]
    baselines = [one for one in methods if not one.startswith("model") and "REINFORCE" not in one]
    assert baselines and all(one in explained for one in (evaluation.headline.name, *baselines))


def test_the_stage_names_the_device_and_time_and_ends_with_the_scores(tmp_path, capsys):
    export, reports = write_report(tmp_path, "text").with_name("export"), tmp_path / "text"
    write_json(reports / "speed.json", {"seconds": 750.0, "device": "cpu"})
    report_stage(tmp_path / "evaluation", export, reports)
    page, said = (reports / "index.html").read_text(), capsys.readouterr().out
    assert "<dt>device</dt><dd>cpu</dd>" in page and "time</dt><dd>12.5 min</dd>" in page
    assert "text: The model beats the baseline." in said and said.endswith("text/index.html\n")


def test_bars_start_at_zero():
    groups = bar_groups(Chart("", "", "", ["a", "b"], {"reward": [-1.0, 3.0]}))
    assert [group[0][:2] for _, group in groups] == [(0, 25), (25, 75)]


def test_expert_load_is_the_end_of_training_in_expert_order():
    def entry(busy):
        return {f"expert_load/0/{at}": float(at == busy) for at in sorted(range(12), key=str)}

    loads = expert_loads({"train": [entry(0)] * 18 + [entry(2), entry(11)]})
    assert loads == {"layer 0": [0, 0, 0.5, *[0] * 8, 0.5]}


def test_the_view_follows_a_body_off_the_canvas_but_not_forever():
    assert view_of(rollout(height=-100)).bottom < -130
    assert view_of(rollout(height=-7000)).height < 1000


@pytest.mark.parametrize(("tracks", "width"), [(1, 640), (3, 320)])
def test_the_gif_shows_each_frame_of_each_track(tmp_path, tracks, width):
    scene = rollout(MARKUP)
    scene["tracks"] = scene["tracks"][:tracks]
    write_gif(tmp_path / "new" / "a.gif", scene)
    view = view_of(scene)
    with Image.open(tmp_path / "new" / "a.gif") as gif:
        assert (gif.n_frames, gif.width) == (FRAMES + 1, 8 + (width + 8) * tracks)

        def is_filled(frame, x, y):
            gif.seek(frame)
            scale = width / view.width
            place = (8 + (x - view.left) * scale, gif.height - 26 - (y - view.bottom) * scale)
            return gif.convert("RGB").getpixel(place) != ImageColor.getrgb("white")

        assert is_filled(0, 100, 285) and is_filled(0, 500, 450) and not is_filled(0, 700, 300)
        assert is_filled(FRAMES, 700, 300) and not is_filled(FRAMES, 100, 285)
        assert is_filled(FRAMES, 470, 520) and not is_filled(FRAMES, 500, 450)
