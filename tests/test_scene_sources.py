import gzip
import json
import lzma
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kilnline.branches.physics.data.scene import HELD_OUT
from kilnline.branches.physics.data.settings import DataSettings
from kilnline.branches.physics.data.store import SceneStore, pack_scene, unpack_scene
from kilnline.branches.physics.simulation.recipes import RECIPES
from kilnline.branches.physics.sources.files import Raw, read_file
from kilnline.branches.physics.sources.ingest import ingest
from kilnline.branches.physics.sources.jsonl import read_scene
from kilnline.branches.physics.sources.packing import scene_text, write_archive
from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.shards.cache import open_shards
from tests.hub_server import COMMIT, NAME, serve_dataset
from tests.project import SHARED, Project, needs_shared
from tests.scenes import FRAMES, simulated, write_packed

SETTINGS = DataSettings(train_per_type=3, val_per_type=2, frames=FRAMES)
SPLITS = {"train": {"pendulum": [0, 1], "pinball": [0]}, "val": {"pendulum": [2], "pong": [0]}}
TEXT = scene_text(simulated("seesaw", frames=4))


def stored(source, folder, workers=1, **changes):
    folder.mkdir()
    with open_shards(Runtime(workers=workers, progress=False)) as shards:
        ingest(str(source), replace(SETTINGS, **changes), shards, folder)
    return json.loads((folder / "dataset.json").read_text())


def test_builtin_scenes_are_seeded_interleaved_and_kept_apart(tmp_path):
    manifest = stored("builtin", tmp_path / "a")
    assert set(manifest["counts"]["train"]) == set(RECIPES) - set(HELD_OUT)
    assert len(RECIPES) == 30 and set(HELD_OUT) <= set(manifest["counts"]["val"])
    train, val = (list(SceneStore(tmp_path / "a", split).read()) for split in ("train", "val"))
    assert len({scene.type for scene in train[:24]}) == 24
    assert not {scene.motion_id() for scene in train} & {scene.motion_id() for scene in val}
    assert len(val) == 60 and not manifest["duplicates_dropped"]
    stored("builtin", tmp_path / "b", workers=2)
    stored("builtin", tmp_path / "c", seed=1)
    assert content_hash(tmp_path / "a") == content_hash(tmp_path / "b")
    assert content_hash(tmp_path / "a/train.scenes") != content_hash(tmp_path / "c/train.scenes")


def _statistics(scene):
    speed = np.linalg.norm(scene.states[..., 3:5], axis=-1)
    means = (speed[:30].mean(), speed.mean(), scene.bodies["mass"].mean())
    materials = (scene.bodies[name].mean() for name in ("radius", "friction", "elasticity"))
    return [len(scene.bodies), len(scene.statics), len(scene.joints), *means, *materials]


@needs_shared
@pytest.mark.parametrize("name", RECIPES)
def test_builtin_scenes_are_like_the_public_ones(name):
    archives = SHARED.glob(f"scenes/*/{name}.tar.gz")
    public = np.array([_statistics(raw.parse()) for one in archives for raw in read_file(one, "")])
    ours = np.array([_statistics(simulated(name, number, 200)) for number in range(25)])
    uncertainty = ours.std(0) * np.sqrt(1 / len(public) + 1 / len(ours))
    slack = np.array([0, 0, 0, 3, 3, 0, 0, 0, 0]) + 0.1 * ours.mean(0)  # speeds near rest are noise
    np.testing.assert_array_less(
        np.abs(public.mean(0) - ours.mean(0)), 3 * uncertainty + slack + 1e-9
    )


@pytest.mark.parametrize("name", ["wind", "plinko", "chain", "seesaw"])
def test_files_and_the_store_hold_a_scene_whole(name):
    scene = simulated(name)
    read = Raw("", scene_text(scene).encode()).parse()
    for copy, tolerance in ((read, 1e-4), (unpack_scene(pack_scene(scene).content), 1e-3)):
        np.testing.assert_allclose(copy.states, scene.states, atol=tolerance)
        assert (copy.type, copy.gravity, copy.timestep) == (name, scene.gravity, scene.timestep)
        assert np.array_equal(copy.bodies, scene.bodies)
        assert np.array_equal(copy.joints, scene.joints)
        np.testing.assert_allclose(copy.statics["position"], scene.statics["position"])


def test_packed_and_loose_layouts_give_the_same_store(tmp_path):
    stored(write_packed(tmp_path / "packed", SPLITS), tmp_path / "a")
    for split, types in SPLITS.items():
        folder = tmp_path / "lösé files" / split
        folder.mkdir(parents=True)
        (folder / "._scene.jsonl").write_bytes(b"\0\5\26\7")
        for name, number in [(name, n) for name, numbers in types.items() for n in numbers]:
            content = scene_text(simulated(name, number)).encode()
            ending, content = (
                (".jsonl.gz", gzip.compress(content)) if number else (".JSONL", content)
            )
            (folder / f"{name}{number}{ending}").write_bytes(content)
    stored(tmp_path / "lösé files", tmp_path / "b")
    for name in ("train.scenes", "train.index", "val.scenes"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


def test_a_scale_turns_a_source_into_pixels(tmp_path):
    stored(write_packed(tmp_path / "source", SPLITS), tmp_path / "store", scale=2)
    scene = next(one for one in SceneStore(tmp_path / "store", "val").read() if one.type == "pong")
    np.testing.assert_allclose(
        scene.states[..., 3], 2 * simulated("pong").states[..., 3], atol=0.01
    )
    assert (scene.bodies["radius"] == 16).all()


def test_held_out_types_and_repeats_are_dropped_and_counted(tmp_path):
    splits = {"train": {"pinball": [0, 1, 2, 3], "pong": [0]}, "val": {"pinball": [1, 7]}}
    manifest = stored(write_packed(tmp_path / "source", splits), tmp_path / "store")
    assert manifest["counts"] == {"train": {"pinball": 3}, "val": {"pinball": 1}}
    assert manifest["duplicates_dropped"] == {"pinball": 1}
    assert list(manifest["notes"].values()) == [1, 1]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\n \n").encode(),
        TEXT.encode("utf-16"),
        TEXT.strip().encode(),
    ],
    ids=["bom", "crlf", "cr", "blank lines", "utf-16", "no last newline"],
)
def test_scene_files_as_people_save_them(content):
    assert pack_scene(Raw("", content).parse()) == pack_scene(Raw("", TEXT.encode()).parse())


def _edited(line, change):
    lines = [json.loads(text) for text in TEXT.splitlines()]
    change(lines[line - 1])
    return "\n".join(map(json.dumps, lines))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the file is empty"),
        (TEXT[:-40], "line 5: not a frame"),
        (_edited(3, lambda frame: frame["objects"][0].update(angle=float("nan"))), "line 3.*NaN"),
        (_edited(3, lambda frame: frame.update(frame=4)), "line 3: expected frame 2 but found 4"),
        (_edited(4, lambda frame: frame["objects"].pop(1)), "line 4: object 1 is missing"),
        (_edited(1, lambda header: header.pop("gravity")), "line 1.*gravity"),
        (_edited(1, lambda header: header["objects"][0].pop("width")), "object 0 has no size"),
        (_edited(1, lambda header: header["constraints"][0].update(body_b=99)), "joint names"),
        (_edited(1, lambda header: header["objects"].extend(header["objects"] * 5000)), "5000"),
        ('{"unknown": ' + "[" * 100_000, "line 1: not a scene header"),
    ],
    ids=range(10),
)
def test_broken_scenes_name_the_line(text, message):
    with pytest.raises(KilnlineError, match=f"^here.*{message}"):
        Raw("here", text.encode()).parse()


@pytest.mark.parametrize(
    ("line", "change", "keys"),
    [
        (1, lambda header: header.update(damping=0.5, paused=False), ["damping", "paused"]),
        (1, lambda header: header["static_geometry"][0].update(width=9), ["static_geometry.width"]),
        (1, lambda header: header["constraints"][0].update(max_force=0), ["constraints.max_force"]),
        (1, lambda header: header["objects"][0].update(radius=3), ["objects.radius"]),  # a box
        (1, lambda header: header.update(seed=1, difficulty=2, run_id="a", wind=None), []),
        (4, lambda frame: frame["objects"][1]["position"].update(z=7), ["objects.position.z"]),
    ],
    ids=range(6),
)
def test_keys_that_are_not_read_are_named_and_change_nothing(line, change, keys):
    notes = Counter()
    scene = Raw("", _edited(line, change).encode()).parse(notes=notes)
    assert [note.split("'")[1] for note in notes] == keys
    assert pack_scene(scene) == pack_scene(Raw("", TEXT.encode()).parse())


def test_ingest_names_an_unread_key_once_with_its_number_of_scenes(tmp_path, capsys):
    source = write_packed(tmp_path / "source", SPLITS)
    for number in (0, 1):
        text = scene_text(simulated("orbit", number)).replace('"angle"', '"asleep": true, "angle"')
        (source / f"train/{number}.jsonl").write_text(text)
    assert list(stored(source, tmp_path / "store")["notes"].values()) == [2]
    assert capsys.readouterr().out.count("2 scenes with the key 'objects.asleep'") == 1


def test_only_the_asked_frames_are_read(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(TEXT.splitlines()[:3]) + "\nnot a frame")
    assert len(read_scene(tmp_path / "a.jsonl", 2).scene.states) == 2


def _flip_checksum(content):
    return content[:-6] + bytes([content[-6] ^ 1]) + content[-5:]


def _cut_between_members(content):
    tar = gzip.decompress(content)
    return gzip.compress(tar[: tar.index(b"pendulum/0/scene_1")])


def _damage_second_header(content):
    return gzip.compress(gzip.decompress(content).replace(b"0/scene_1", b"0/scene_9"))


@pytest.mark.parametrize(
    "damage",
    [lambda content: content[:-400], _flip_checksum, _cut_between_members, _damage_second_header],
)
def test_a_damaged_archive_stops_the_stage(tmp_path, damage):
    archive = write_packed(tmp_path / "source", SPLITS) / "train/pendulum.tar.gz"
    archive.write_bytes(damage(archive.read_bytes()))
    with pytest.raises(KilnlineError, match=r"pendulum.tar.gz, .*member pendulum/0/scene_\d.jsonl"):
        stored(tmp_path / "source", tmp_path / "store")


def test_an_archive_of_one_type_is_left_once_it_has_given_enough(tmp_path):
    source = write_packed(
        tmp_path / "source", {"train": {"orbit": range(5)}, "val": {"orbit": [9]}}
    )
    archive = source / "train/orbit.tar.gz"
    sound = archive.read_bytes()
    archive.write_bytes(_flip_checksum(sound))
    manifest = stored(source, tmp_path / "a")
    assert manifest["counts"]["train"] == {"orbit": 3} and "verify_archives" in str(
        manifest["notes"]
    )
    with pytest.raises(KilnlineError, match="cut short or corrupt"):
        stored(source, tmp_path / "b", verify_archives=True)
    archive.unlink()
    kinds = [("orbit", at) for at in range(5)] + [("pinball", 0)]
    members = [(f"{at}.jsonl", scene_text(simulated(*one))) for at, one in enumerate(kinds)]
    write_archive(source / "train/all.tar.gz", members)
    (source / "train/z.jsonl").write_text(members[4][1])
    assert stored(source, tmp_path / "c")["counts"]["train"] == {"orbit": 3, "pinball": 1}


def test_test_scenes_are_not_read_and_unread_scenes_are_an_error(tmp_path):
    splits = {
        "train": {"orbit": [0]},
        "dev": {"orbit": [1]},
        "test": {"orbit": [2], "pinball": [0]},
    }
    source = write_packed(tmp_path / "source/data", splits).parent
    assert stored(source, tmp_path / "a")["counts"] == {"train": {"orbit": 1}, "val": {"orbit": 1}}
    more = lzma.compress(scene_text(simulated("pinball")).encode())
    for at, (name, fix) in enumerate([("a.zip", "Convert them"), ("a.jsonl.xz", "Move them into")]):
        (source / name).write_bytes(more * 20)
        with pytest.raises(KilnlineError, match=f"would go unread, such as .*{name}. {fix}"):
            stored(source, tmp_path / str(at))
        (source / name).unlink()
    (source / "data/train/a.jsonl.xz").write_bytes(more)
    assert stored(source, tmp_path / "b")["counts"]["train"] == {"orbit": 1, "pinball": 1}


def test_a_truncated_scene_stops_the_stage_unless_skipping_is_asked_for(tmp_path):
    source = write_packed(tmp_path / "source", SPLITS)
    write_archive(source / "train/seesaw.tar.gz", [("seesaw/short.jsonl", TEXT)])
    with pytest.raises(KilnlineError, match=r"seesaw.tar.gz, member seesaw/short.jsonl, line 6"):
        stored(source, tmp_path / "a")
    manifest = stored(source, tmp_path / "b", skip_corrupt=True)
    assert ["seesaw/short.jsonl" in entry for entry in manifest["skipped"]] == [True]
    assert manifest["counts"]["train"] == {"pendulum": 2, "pinball": 1}


def test_the_hub_is_streamed_at_one_commit_through_faults(tmp_path):
    source = write_packed(tmp_path / "source", SPLITS)
    project = Project(tmp_path / "project", f"physics.source=hf://{NAME}", "physics.data.frames=95")
    with serve_dataset(source, faults=[500, 429]) as hub:
        project.run(sys.executable, "-m", "tasks", "physics", "ingest", env=hub.environment)
        assert not hub.faults
        stored(source, tmp_path / "local")
        streamed = project.root / "data/physics/dataset/train.scenes"
        assert streamed.read_bytes() == (tmp_path / "local/train.scenes").read_bytes()
        assert all(COMMIT in path for path in hub.requests if path.endswith(".tar.gz"))
        project.set("physics.source=hf://nobody/nothing")
        missing = project.run("dvc", "repro", check=False, env=hub.environment)
    assert "error: hf://nobody/nothing" in missing.stdout and "Traceback" not in missing.stdout
