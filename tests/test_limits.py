"""Past a limit, input is refused without being held whole."""

import gzip
import json
import tarfile
import tracemalloc

import pytest

from kilnline.branches.physics.sources import files, jsonl
from kilnline.branches.physics.sources.packing import scene_text
from kilnline.core.errors import KilnlineError
from kilnline.core.files import list_files
from kilnline.core.json_files import json_records
from kilnline.core.text_files import as_text, open_unpacked
from kilnline.core.yaml_files import read_yaml
from tests.scenes import simulated

_MEBIBYTE = gzip.compress(b"x" * 2**20)
_SCENE = scene_text(simulated("pinball", frames=3)).splitlines()


def endless(start=b""):
    """Four gibibytes, packed."""
    return gzip.compress(start) + _MEBIBYTE * 4096


def tar_header(kind):
    member = tarfile.TarInfo("a.jsonl")
    member.size, member.type = 2**32, kind
    return member.tobuf()


def with_many(key, count):
    header = json.loads(_SCENE[0])
    return json.dumps(header | {key: header[key][:1] * count}).encode()


def aliases():
    lines = [f"a{at + 1}: &a{at + 1} [{', '.join([f'*a{at}'] * 9)}]" for at in range(12)]
    return "\n".join(["a0: &a0 x", *lines]).encode()


def read_archive(path):
    return list(files.read_file(path, path.name))


def read_records(path):
    with open_unpacked(path) as stream:
        return list(json_records(as_text(stream), path))


CASES = {
    "a line": ("a.jsonl.gz", endless, read_records, "line 1: longer than the limit"),
    "a scene's line": ("a.jsonl.gz", endless, jsonl.read_scene, "line 1: longer than the limit"),
    "a member": ("a.tgz", lambda: endless(tar_header(tarfile.REGTYPE)), read_archive, "unpacks to"),
    "a name": (
        "a.tgz",
        lambda: endless(tar_header(tarfile.GNUTYPE_LONGNAME)),
        read_archive,
        "too long",
    ),
    "bodies": ("a.jsonl", lambda: with_many("objects", 5001), jsonl.read_scene, "<= 5000"),
    "statics": (
        "a.jsonl",
        lambda: with_many("static_geometry", 20001),
        jsonl.read_scene,
        "<= 20000",
    ),
    "frames": ("a.jsonl", lambda: "\n".join(_SCENE).encode(), jsonl.read_scene, "body-frames"),
    "nested records": ("a.jsonl", lambda: b"[" * 10**6, read_records, "line 1: not JSON"),
    "a nested scene": (
        "a.jsonl",
        lambda: b'{"a":' * 10**6,
        jsonl.read_scene,
        "line 1: not a scene",
    ),
    "nested params": ("a.yaml", lambda: b"- " * 10**4, read_yaml, "not valid YAML"),
    "aliases": ("a.yaml", aliases, read_yaml, "expands to more than"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_refusal_needs_little_memory(case, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_SCENE_BYTES", 2**25)
    monkeypatch.setattr(jsonl, "MAX_BODY_FRAMES", 2)
    name, content, read, message = CASES[case]
    (tmp_path / name).write_bytes(content())
    tracemalloc.start()
    try:
        with pytest.raises(KilnlineError, match=f"{name}.*{message}"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_a_folder_that_holds_itself_is_not_read_over_and_over(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    with pytest.raises(KilnlineError, match="links to a folder above it"):
        list_files(tmp_path)
