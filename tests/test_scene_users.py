"""Users' own scenes: units, starts, refusals and packing, with a stored model."""

import json
import tracemalloc
from dataclasses import replace

import datasets
import numpy as np
import pytest
from PIL import Image

from benchmarks.floors import ImpulseLaws
from kilnline import api
from kilnline.branches.physics.codecs.frames.codec import header_lines
from kilnline.branches.physics.codecs.kicks.codec import KickCodec
from kilnline.branches.physics.data.scene import SEGMENT_RADIUS
from kilnline.branches.physics.data.store import SceneStore
from kilnline.branches.physics.simulation.restart import restart
from kilnline.branches.physics.sources.files import Raw
from kilnline.branches.physics.sources.packing import scene_text
from kilnline.cli.main import main
from tests.project import ROOT
from tests.scenes import simulated

STORED = ROOT / "tests/stored/0.1/physics"
SURFACE = {"friction": 0.5, "elasticity": 0.5}


def point(x, y):
    return {"x": x, "y": y}


def ball(number, x, y, radius, **more):
    shape = {"type": "circle", "radius": radius, "material": {"mass": 1, **SURFACE}}
    return {"id": number, "position": point(x, y), **shape, **more}


def write_header(path, objects, unit=1, **more):
    floor = {"type": "segment", "p1": point(-500 / unit, 0), "p2": point(500 / unit, 0), **SURFACE}
    header = {"gravity": point(0, -981 / unit), "timestep": 1 / 60, "static_geometry": [floor]}
    path.write_text(json.dumps(header | {"objects": objects} | more))
    return path


def predict(scene, out, *options):
    arguments = [STORED / "export", scene, "--out", out, *options]
    return main(["predict", *map(str, arguments)])


def test_metres_get_a_warning_and_with_a_scale_move_as_pixels_do(tmp_path, capsys):
    pixels = write_header(tmp_path / "px.jsonl", [ball(0, 0, 30, 12.5, velocity=point(50, 0))])
    thrown = ball(0, 0, 0.3, 0.125, velocity=point(0.5, 0))
    metres = write_header(tmp_path / "m.jsonl", [thrown], unit=100)
    assert predict(metres, tmp_path / "out", "--frames", 1) == 0
    warning = capsys.readouterr().err
    assert "m.jsonl: a body's width is 0.25 px" in warning and "--scale 100." in warning
    with pytest.warns(api.SceneWarning, match="scene 0: a body's width"):
        api.load_predictor(STORED / "export").predict([api.read_scene(metres).scene], 1)
    assert predict(metres, tmp_path / "out", "--scale", 100, "--frames", 20, "--gif") == 0
    assert predict(pixels, tmp_path / "out", "--frames", 20) == 0
    assert not capsys.readouterr().err
    small, large = (api.read_scene(tmp_path / "out" / one.name).scene for one in (metres, pixels))
    np.testing.assert_allclose(small.scaled(100).states, large.states, atol=1e-3)
    assert small.scaled(100).statics["radius"] == SEGMENT_RADIUS
    assert large.first_frame == 1 and large.states[0, 0, 0] == pytest.approx(50 / 60, abs=1e-4)
    with Image.open(tmp_path / "out/m.gif") as gif:
        assert gif.n_frames == 21


def test_a_prediction_goes_on_from_its_own_output(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(scene_text(simulated("pinball", frames=4)))
    assert predict(tmp_path / "a.jsonl", tmp_path / "whole", "--frames", 12) == 0
    assert predict(tmp_path / "a.jsonl", tmp_path / "half", "--frames", 6) == 0
    options = ("--frames", 6, "--context", "all")
    assert predict(tmp_path / "half/a.jsonl", tmp_path / "rest", *options) == 0
    assert "wrote frames 11 to 16" in capsys.readouterr().out
    whole, rest = (api.read_scene(tmp_path / one / "a.jsonl").scene for one in ("whole", "rest"))
    assert rest.first_frame == 11
    np.testing.assert_allclose(rest.states, whole.states[6:], atol=0.01)


@pytest.mark.parametrize(("radius", "unit"), [(12, 1), (12, 100), (200, 100)])
def test_a_ball_rests_on_a_segments_own_radius(tmp_path, radius, unit):
    ends = {"p1": point(-500 / unit, 0), "p2": point(500 / unit, 0)}
    floor = {"type": "segment", **ends, "radius": radius / unit, **SURFACE}
    resting = ball(0, 0, (radius + 15) / unit, 15 / unit)
    file = write_header(tmp_path / "a.jsonl", [resting], unit, static_geometry=[floor])
    scene = api.read_scene(file).scene
    (states,) = ImpulseLaws().predict([scene.scaled(unit)], 30)
    assert states[-1, 0, 1] == pytest.approx(radius + 15, abs=2)
    packed = Raw("", scene_text(scene.scaled(unit)).encode()).parse()
    assert packed.statics["radius"] == pytest.approx([radius])


def test_a_segments_radius_reaches_pymunk_and_the_kicks_and_frames_codecs(tmp_path):
    def dropped(height, **size):
        floor = {"type": "segment", "p1": point(-500, height), "p2": point(500, height), **SURFACE}
        file = write_header(
            tmp_path / "a.jsonl", [ball(0, 0, 40, 15)], static_geometry=[floor | size]
        )
        scene = api.read_scene(file).scene
        return replace(scene, states=restart(scene, 90), first_frame=1)

    usual = dropped(0)
    thick = dropped(-18, radius=20)  # with the same surface
    assert thick.states[-1, 0, 1] == pytest.approx(17, abs=0.2)
    prompts = KickCodec(4, 50).documents(usual).prompts
    same_motion = replace(thick, states=usual.states)
    assert len(prompts) and np.array_equal(KickCodec(4, 50).documents(same_motion).prompts, prompts)
    assert header_lines(usual)[-1] == "Static: segment (-500, 0) (500, 0)\n"
    assert header_lines(thick)[-1] == "Static: segment (-500, -18) (500, -18) r=20\n"


def test_a_key_that_is_not_read_gets_one_warning(tmp_path, capsys):
    thrown = ball(0, 0, 90, 10, velocity=point(5, 0) | {"z": 1})
    files = [str(write_header(tmp_path / f"{name}.jsonl", [thrown])) for name in "ab"]
    options = ["--out", str(tmp_path / "out"), "--frames", "1"]
    assert main(["predict", str(STORED / "export"), *files, *options]) == 0
    [line] = capsys.readouterr().err.splitlines()
    assert "'objects.velocity.z', which is not read" in line and line.endswith(": 2")
    with pytest.warns(api.SceneWarning, match=r"a\.jsonl: .*'objects\.velocity\.z'"):
        assert api.read_scene(files[0]).scene.states[0, 0, 3] == 5


def test_a_guessed_anchor_gets_a_warning(tmp_path, capsys):
    pin = {"type": "PinJoint", "body_a": "static", "body_b": 0}
    for joint, warnings in ((pin, 1), (pin | {"anchor_a": [0, 400]}, 0)):
        scene = write_header(tmp_path / "a.jsonl", [ball(0, 90, 300, 10)], constraints=[joint])
        assert predict(scene, tmp_path / "out", "--frames", 1) == 0
        assert capsys.readouterr().err.count("constraints[0], so that is guessed") == warnings


@pytest.mark.parametrize(
    ("key", "supported"),
    [
        ("objects", "circle and rectangle"),
        ("static_geometry", "segment and circle"),
        ("constraints", "PinJoint and PivotJoint"),
    ],
)
def test_an_unsupported_type_lists_the_supported_ones(key, supported):
    header = json.loads(scene_text(simulated("pendulum", frames=1)).splitlines()[0])
    header[key][0]["type"] = "Spring"
    with pytest.raises(api.KilnlineError, match=rf"line 1: {key}\[0\].*'Spring'.*{supported}\.$"):
        Raw("here", json.dumps(header).encode()).parse()


def test_thousands_of_discs_get_a_result_or_a_refusal_in_little_memory(tmp_path, capsys):
    heap = write_header(tmp_path / "heap.jsonl", [ball(at, 0, 99, 9) for at in range(5000)])
    column = write_header(tmp_path / "up.jsonl", [ball(at, 0, 30 * at, 9) for at in range(3000)])
    api.load_predictor(STORED / "export")  # its imports are slow to trace
    tracemalloc.start()
    try:
        assert predict(heap, tmp_path / "out") == 1
        assert predict(column, tmp_path / "out", "--frames", 1) == 0
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()
    assert "heap.jsonl: more than 1,000,000 pairs of shapes overlap" in capsys.readouterr().err


def test_a_packed_store_loads_with_datasets_and_holds_the_same_scenes(tmp_path, capsys):
    command = ["pack", str(STORED / "dataset"), "--out", str(tmp_path / "packed")]
    assert main(command) == 0
    assert main(command) == 1 and "Choose a new folder" in capsys.readouterr().err
    loaded = datasets.load_dataset(str(tmp_path / "packed"), streaming=True)
    for theirs, ours in (("train", "train"), ("validation", "val")):
        stored = sorted(SceneStore(STORED / "dataset", ours).read(), key=lambda one: one.type)
        rows = list(loaded[theirs])
        assert len(rows) == len(stored) > 0
        for row, scene in zip(rows, stored, strict=True):
            assert row["__key__"].startswith(f"{scene.type}/0000000/scene_")
            read = Raw("", row["jsonl"]).parse()
            np.testing.assert_allclose(read.states, scene.states, atol=1e-4)
            assert np.array_equal(read.joints, scene.joints)
