"""The frames codec: its text, reading it back, and a real run."""

import re

import numpy as np

from kilnline.branches.physics.codecs.frames.codec import FramesCodec, frame_lines
from kilnline.branches.physics.data.store import SceneStore
from kilnline.tokens.bpe import load_tokenizer
from kilnline.tokens.packed import IGNORED, TokenFile
from tests.project import Project
from tests.scenes import simulated, write_packed

CODEC = FramesCodec(2)


def test_true_lines_keep_to_the_grammar_and_read_back_as_the_true_states():
    scene = simulated("seesaw", frames=8)

    def write(passages):
        ((header, text, lines),) = passages
        assert header + text == CODEC.document(scene.first(4))
        answers = []
        for line, true in zip(lines, [*frame_lines(scene)][text.count("\n") :], strict=True):
            assert re.fullmatch(f"{line.prompt}{line.grammar}\n", true)
            answers.append(true.removeprefix(line.prompt))
        return [answers]

    (states,) = CODEC.predict(write, [scene.first(4)], 4)
    np.testing.assert_allclose(states, scene.states[4:], atol=1e-4)


def test_a_run_reports_whole_scenes_and_leaves_no_state_unusable(tmp_path):
    write_packed(tmp_path / "scenes", {"train": {"pinball": [0, 1, 2]}, "val": {"pinball": [3]}})
    project = Project(
        tmp_path / "project",
        "physics.source=../scenes",
        "physics.data.frames=95",
        "physics.tokenizer.codec=frames",
        "physics.tokenize.block_size=256",
        "physics.model={hidden: 16, mlp: 16, layers: 1, heads: 2}",
        "physics.train={steps: 2, batch_size: 2}",
    )
    project.run_here("physics")
    data = project.root / "data/physics"
    tokenizer, stored = load_tokenizer(data / "tokenizer"), SceneStore(data / "dataset", "train")
    longest = max(len(tokenizer.encode(CODEC.document(scene))) for scene in stored.read())
    statistics = project.json("reports/physics/TOKENIZER_STATS.json")
    assert (statistics["vocab_size"], statistics["max_tokens"]) == (512, longest)
    rows = TokenFile(data / "tokens", "train").read(np.arange(3))
    for tokens, labels in zip(rows["input_ids"], rows["labels"], strict=True):
        assert tokenizer.decode(tokens).startswith("Type: pinball\nGravity: (0, -981)\n")
        assert tokenizer.decode(labels[labels != IGNORED]).startswith(("Frame ", "obj_0: pos=("))
    assert project.json("reports/physics/metrics.json")["missing_body_frames"] == 0
    assert "Its codec, frames, only writes" in (data / "export/README.md").read_text()
    assert "LFM2" in (project.root / "reports/physics/index.html").read_text()
