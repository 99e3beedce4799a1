"""Mutated inputs for our parsers: `python -m tests.fuzzing [INPUTS]`.

Each target returns whether its input was accepted. Only a KilnlineError may refuse one.
"""

import contextlib
import functools
import gzip
import io
import json
import random
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from kilnline.branches.agent.audit.cases import Action, parse_action
from kilnline.branches.agent.audit.environment import AuditGame
from kilnline.branches.agent.connections import LocalConnection
from kilnline.branches.agent.openenv.protocol import Session
from kilnline.branches.physics.codecs.kicks.codec import KICK_CODEC, KickCodec
from kilnline.branches.physics.codecs.kicks.rollout import roll_out
from kilnline.branches.physics.codecs.kicks.words import KICK, VOCABULARY
from kilnline.branches.physics.codecs.words.vocabulary import NO_WORD
from kilnline.branches.physics.data.settings import CODEC_FILE
from kilnline.branches.physics.data.store import pack_scene, unpack_scene
from kilnline.branches.physics.sources.files import Raw, read_file
from kilnline.branches.physics.sources.packing import scene_text
from kilnline.branches.text.questions import read_questions
from kilnline.core.errors import KilnlineError
from kilnline.project.checks import check_project
from kilnline.project.params import load_params
from tests.corpora import DOCUMENTS, ingested, json_lines, parquet, table
from tests.project import ROOT
from tests.scenes import simulated

_JSON_PIECES = [b"", b"-", b"1e999", b"null", b'"', b"[", b"}", b"\n", b"\xff", b"\0", b"Infinity"]
_YAML_PIECES = [
    *(b"", b"\t", b": ", b"[", b"{}", b"\n", b"- ", b"&a ", b"*a", b"!!int ", b"? ", b"\0", b"~"),
    *(b"9" * 400, b"[" * 2000, b"\xff", b"<<: ", b"!!set ", b"!!binary ", b"2020-01-01", b"${a}"),
]
_ODD_VALUES = [None, True, -1, 10**400, 0.5, float("nan"), "", "\ud800", [], [[]], {}]
_EXTREMES = [0, 0, 1e-6, 1e-300, -1, 1, 2, 1e9, -1e9, "static"]
_USER = {"role": "user", "content": "Say it."}
_ODD_NAMES = [":", "a:", ":b", "a.:b", "../a:b", "a:b:c", "a\0:b", "tests.tiny:absent", "llama", 4]
_OVERRIDES = {
    "source": [{"path": "builtin", "weight": 3}, {"path": "README.md", "weight": 1, "data": {}}],
    "model": {"architecture": "moe", "options": {"num_key_value_heads": 2, "hidden_size": 64}},
    "train": {"optimizer": "muon", "max_epochs": 2},
    "evaluate": {"metrics": ["tests.tiny:sentences"], "ngram_tokens": 100},
}
_ACTION = Action("A1", "FLAG", "SAN-1")


def spliced(content, pieces, rng):
    at = rng.randrange(len(content))
    return content[:at] + rng.choice(pieces) + content[at + rng.choice((0, 1, 3, 40)) :]


def mutated(value, rng, leaves=_ODD_VALUES, depth=0.8):
    if isinstance(value, dict) and value and rng.random() < depth:
        key = rng.choice(list(value))
        return value | {key: mutated(value[key], rng, leaves, depth)}
    if isinstance(value, list) and value and rng.random() < depth:
        at = rng.randrange(len(value))
        return [*value[:at], mutated(value[at], rng, leaves, depth), *value[at + 1 :]]
    return rng.choice(leaves)


@functools.cache
def _scenes():
    names = ("pendulum", "wrecking_ball", "seesaw", "pinball", "chain")
    return [scene_text(simulated(name, frames=5)).encode() for name in names]


def scene_reader(rng, folder):
    content = spliced(rng.choice(_scenes()), _JSON_PIECES, rng)
    assert np.isfinite(Raw("", content).parse().states).all()
    return True


def archive_reader(rng, folder):
    content, packed = _scenes()[0], io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name in ("a.jsonl", "é" * 60 + ".jsonl"):
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    whole = gzip.compress(packed.getvalue(), mtime=0)
    (folder / "a.tar.gz").write_bytes(spliced(whole, [b"", b"\0", b"\xff", whole[:20]], rng))
    if rng.random() < 0.1:
        (folder / "a.tar.gz").write_bytes(whole + bytes(rng.randrange(9)))
    assert [raw.content for raw in read_file(folder / "a.tar.gz", "a")] == [content] * 2
    return True


def codec(rng, folder):
    """Scenes that may be valid but are absurd, from the file through to a rollout."""
    lines = [json.loads(line) for line in rng.choice(_scenes()).splitlines()]
    for at in rng.choices((0, 0, 0, 1, 2, 3), k=rng.randint(1, 3)):
        lines[at] = mutated(lines[at], rng, _EXTREMES, depth=1)
    content = "\n".join(map(json.dumps, lines[: rng.randint(2, 6)])).encode()
    scene = unpack_scene(pack_scene(Raw("", content).parse()).content)
    fields = {"neighbours": rng.randint(1, 6), "steps_per_scene": 50}
    stored = KICK_CODEC.stamp(fields)
    (folder / CODEC_FILE).write_text(
        json.dumps(mutated(stored, rng) if rng.random() < 0.1 else stored)
    )
    loaded = KickCodec.load(folder)
    for words in loaded.documents(scene)[:2]:
        assert ((words >= NO_WORD) & (words < len(VOCABULARY.words))).all()

    def answer(prompts):
        return np.full(len(prompts.words), KICK), np.ones((len(prompts.words), 6))

    assert np.isfinite(roll_out([scene], 2, loaded, answer)).all()
    return True


def params(rng, folder):
    if not (folder / "presets").exists():
        shutil.copytree(ROOT / "presets", folder / "presets")
    content = spliced((ROOT / "params.yaml").read_bytes(), _YAML_PIECES, rng)
    (folder / "params.yaml").write_bytes(content)
    return bool(load_params(folder).branches)


def actions(rng, folder):
    text = spliced(_ACTION.text(), ["", *'{}[]",: 1\\\0é'], rng)
    action = parse_action(text, "A1")
    assert action is None or action._asdict() == json.loads(text)
    return action is not None


def protocol(rng, folder):
    session = Session(LocalConnection(lambda: AuditGame("fixed")))
    reset = {"type": "reset", "data": {"seed": 7, "episode_id": "e"}}
    session.reply(json.dumps(reset))
    message = rng.choice([reset, {"type": "step", "data": _ACTION._asdict()}])
    whole = json.dumps(message).encode()
    text = rng.choice([json.dumps(mutated(message, rng)), spliced(whole, _JSON_PIECES, rng)])
    return json.loads(json.dumps(session.reply(text), allow_nan=False))["type"] != "error"


def _mutated_file(rng, folder, rows):
    """Half have an odd value in a sound file, and half have damaged bytes."""
    kinds = {"jsonl": json_lines, "json": lambda rows: json.dumps(rows).encode()}
    if rng.random() < 0.5:
        kind = rng.choice([*kinds])
        changed = [*rows[1:], mutated(rows[0], rng)]
        content = "\n".join(map(json.dumps, changed if kind == "jsonl" else [changed])).encode()
    else:
        kinds |= {"csv": table, "parquet": parquet}
        kind = rng.choice([*kinds])
        content = spliced(kinds[kind](rows), [*_JSON_PIECES, b",", b"\r", b";"], rng)
    (file := folder / f"rows.{kind}").write_bytes(content)
    return file


def corpus(rng, folder):
    row = rng.choice(
        [
            lambda text: {"text": text},
            lambda text: {"prompt": "Say it.", "response": text},
            lambda text: {"messages": [_USER, {"role": "assistant", "content": text}]},
        ]
    )
    found = ingested(_mutated_file(rng, folder, [*map(row, DOCUMENTS[:40])]))
    assert found.train and found.val
    return True


def questions(rng, folder):
    asked = {"question": "Which?", "choices": ["this", "that"], "answer": 1}
    row = rng.choice([asked, {"sentence_good": "It is.", "sentence_bad": "It are."}])
    found = read_questions(str(_mutated_file(rng, folder, [row] * 3)), pairs=row is not asked)
    assert all(one.answer in range(len(one.choices)) for one in found)
    return True


def overrides(rng, folder):
    """Mixtures, plug-ins and a model's options, as the Prefect UI could send them."""
    key, value = rng.choice([*_OVERRIDES.items()])
    override = f"text.{key}={json.dumps(mutated(value, rng, [*_ODD_VALUES, *_ODD_NAMES]))}"
    return bool(check_project(ROOT, ["branches=[text]", override]).branches)


TARGETS = (
    *(scene_reader, archive_reader, codec, params, overrides),
    *(corpus, questions, actions, protocol),
)


def count_accepted(target, seeds):
    accepted = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for seed in seeds:
            try:
                with contextlib.suppress(KilnlineError):
                    accepted += target(random.Random(seed), Path(folder))
            except Exception as error:
                error.add_note(f"{target.__name__}, seed {seed}")
                raise
    return accepted


if __name__ == "__main__":
    inputs = int(sys.argv[1]) if sys.argv[1:] else 5000
    for one in TARGETS:
        print(f"{one.__name__}: {count_accepted(one, range(inputs))} of {inputs} accepted")
