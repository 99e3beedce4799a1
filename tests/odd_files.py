"""Inputs as people save them, and stored files that are broken: `python -m tests.odd_files`."""

import codecs
import contextlib
import gzip
import io
import json
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from kilnline.branches.physics.sources.packing import scene_text
from kilnline.branches.text.questions import read_questions
from kilnline.cli.main import main
from kilnline.core.code import loaded_modules
from kilnline.core.errors import run_reporting_errors
from kilnline.core.files import content_hash, list_files
from kilnline.project.kinds import KINDS
from tests.examples import write_examples
from tests.imagery import DATES, write_npz, write_site
from tests.project import Project
from tests.scenes import simulated
from tests.tiny import sentences

STORED = Path(__file__).with_name("stored") / "0.1"
SAVED = {
    "byte-order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16, big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "UTF-16, unmarked": lambda text: text.encode("utf-16-le"),
    "blank lines": lambda text: ("\n\n" + text.replace("\n", "\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
SAVED_CSV = {
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "a title": lambda text: f"Our scenes\n\n{text}".encode(),
    "capitals": lambda text: (text[: text.index("\n")].upper() + text[text.index("\n") :]).encode(),
    "dates with slashes": lambda text: re.sub(r",(\d+)-(\d+)-", r",\1/\2/", text).encode(),
}
BROKEN = {
    "cut in half": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "emptied": lambda file: file.write_bytes(b""),
    "deleted": Path.unlink,
}
_READERS = {"dataset": "tokenize", "tokenizer": "tokenize", "tokens": "train", "model": "evaluate"}


def attempt(action):
    """Whether it succeeded, and what it printed. A traceback is raised."""
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        return run_reporting_errors(action) == 0, said.getvalue()


def _sources(folder):
    """Each kind of input: its file and text, its params, and the other ways to save it."""
    scenes, images = folder / "scenes", folder / "images"
    for split, number in (("train", 0), ("val", 1)):
        (scenes / split).mkdir(parents=True)
        (scenes / split / "a.jsonl").write_text(scene_text(simulated("pinball", number)))
    rows = ["file,site,date"]
    for site, east in (("a", 500_000), ("b", 600_000)):
        write_site(images / site, east=east)
        rows += [f"{site}/{day}.tif,{site},{day}" for day in DATES]
    (images / "scenes.csv").write_text("\n".join(rows) + "\n")
    texts = [f"{at} café <eos> {one}" for at, one in enumerate(sentences(80))]
    (folder / "a.txt").write_text("\n\n".join(texts) + "\n")
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": one}) + "\n" for one in texts))
    (folder / "a.json").write_text(json.dumps([{"text": one} for one in texts], indent=1))
    (folder / "a.csv").write_text(_table(["id", "text"], enumerate(texts)))
    chats = [{"prompt": f"Say {at}.", "response": one} for at, one in enumerate(texts)]
    (folder / "chats.jsonl").write_text("".join(json.dumps(one) + "\n" for one in chats))
    (folder / "chats.csv").write_text(_table(chats[0], map(dict.values, chats)))
    packed = {"gzip": lambda text: gzip.compress(text.encode())}
    yield "physics", scenes, scenes / "train/a.jsonl", packed, "data.frames=95"
    yield "mae", images, images / "scenes.csv", SAVED_CSV, "data={frames: 2, image_size: 8}"
    for name in ("a.txt", "a.jsonl", "a.json", "a.csv", "chats.jsonl", "chats.csv"):
        more = SAVED_CSV if name.endswith(".csv") else {}
        yield "text", folder / name, folder / name, packed | more, "data={}"


def _table(columns, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in (columns, *rows))


def _other_inputs(root):
    """Each file, the other ways to save it, and how it is read."""
    pairs = _table(["sentence_good", "sentence_bad"], [("Cafés open.", "Cafés opens.")] * 2)
    quiz = {"question": "Snow is", "choices": ["hot", "white"], "answer": 1}
    (root / "pairs.csv").write_text(pairs)
    (root / "quiz.jsonl").write_text(f"{json.dumps(quiz)}\n" * 2)
    write_examples(root)
    yield root / "pairs.csv", SAVED_CSV, lambda: read_questions(str(root / "pairs.csv"), pairs=True)
    yield root / "quiz.jsonl", {}, lambda: read_questions(str(root / "quiz.jsonl"), pairs=False)
    yield root / "signum.py", {}, lambda: loaded_modules(root, ["signum"])


def try_saved_files(top):
    outcomes, folder = Counter(), top / "mes données"
    project = Project(top / "project", f"branches=[{','.join(KINDS)}]")

    def compare(file, ways, read):
        text, clean = file.read_text(), read()
        for name, save in ways.items():
            file.write_bytes(save(text))
            found = []
            is_read, said = attempt(lambda: found.append(read()))  # noqa: B023
            assert found == [clean] if is_read else file.name in said, (file, name, said)
            outcomes["same result" if is_read else f"refused: {file.name}, {name}"] += 1
        file.write_text(text)

    compare(project.root / "params.yaml", SAVED, project.params)
    for branch, source, file, more, setting in _sources(folder):
        project.set(f"{branch}.source={source}", f"{branch}.{setting}")

        def read(branch=branch):
            project.run_here(branch, "ingest")
            return content_hash(project.root / "data" / branch / "dataset")

        attempt(lambda: read() and None)
        for clutter in (".DS_Store", f"._{file.name}"):
            file.with_name(clutter).write_bytes(b"\0\5\26\7")
        compare(file, SAVED | more, read)
    for file, more, read in _other_inputs(project.root):
        compare(file, SAVED | more, read)
    return outcomes


def _use_export(branch, folder, scratch):
    scratch.mkdir(exist_ok=True)
    write_npz(scratch.parent / "chips.npz")
    commands = {
        "physics": ["predict", folder, STORED / "scene.jsonl", "--frames", 2, "--out", scratch],
        "text": ["generate", folder, "the", "--max-tokens", 3],
        "mae": ["embed", folder, scratch.parent / "chips.npz", "--out", scratch / "out.npz"],
        "agent": ["diff", STORED / "agent/export", folder],
    }
    return main([str(part) for part in commands[branch]])


def try_broken_files(top, branch, ways=BROKEN):
    """A broken file is refused by name, or else is not needed: the result is the same."""
    short = f"{branch}.train={{steps: 1, batch_size: 2, validations: 1}}"
    if branch == "agent":
        short = "agent.train={steps: 1, batch_size: 2, warm_steps: 1, validation_cases: 1}"
    project = Project(top, f"branches=[{branch}]", "runtime.progress=false", short)
    if branch == "agent":
        project.set("agent.evaluate.unconstrained_cases=1", "agent.model={hidden: 16, mlp: 32}")
    data, outcomes = top / "data" / branch, Counter()
    made = {"tokenize": data / "tokens", "train": data / "model", "evaluate": data / "evaluation"}

    def use(part, change=lambda: None):
        for old in (data, top / ".kilnline", top / "out"):
            shutil.rmtree(old, ignore_errors=True)
        shutil.copytree(STORED / branch, data)
        change()
        if part == "export":
            is_used, said = attempt(lambda: _use_export(branch, data / part, top / "out"))
            return is_used and (said, [one.stat().st_size for one in list_files(top / "out")]), said
        is_used, said = attempt(lambda: project.run_here(branch, _READERS[part]))
        return is_used and content_hash(made[_READERS[part]]), said

    for part in (*_READERS, "export"):
        clean, said = use(part)
        assert clean, said
        for file in list_files(STORED / branch / part):
            for name, spoil in ways.items():
                target = data / file.relative_to(STORED / branch)
                result, said = use(part, lambda: spoil(target))  # noqa: B023
                is_named = str(target.parent) in said or target.name in said
                assert result == clean or (not result and is_named), (target, name, said)
                outcomes["not needed" if result else "refused"] += 1
    return outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for branch in KINDS:
            print(f"broken, {branch}:", dict(try_broken_files(Path(name, branch), branch)))
        print("as people save them:", dict(try_saved_files(Path(name))))
