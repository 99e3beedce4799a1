"""What the text codecs share: constrained decoding, and a user's codec of two functions."""

import re
import sys

import numpy as np
import pytest
import torch

from kilnline.branches.physics.codecs.plugins.functions import FunctionCodec
from kilnline.branches.physics.codecs.text.codec import Line, Passage
from kilnline.branches.physics.codecs.text.writer import Writer
from kilnline.core.errors import KilnlineError
from kilnline.lm.models import build_model
from kilnline.lm.settings import LmSettings
from kilnline.tokens.bpe import special_ids, split_at_spaces, train_bpe
from tests.examples import FILES
from tests.project import Project
from tests.scenes import simulated, write_packed

TOKENIZER = train_bpe([" ".join(map(str, range(-30, 30))) * 3], 512, split_at_spaces())
SCENE = simulated("basketball", frames=7)


def random_model(architecture="llama"):
    shape = LmSettings(architecture=architecture, hidden=32, mlp=32, layers=2, heads=2)
    model = build_model(shape, TOKENIZER, 48, seed=0).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("architecture", ["llama", "gru"])
def test_lines_keep_to_their_grammars_as_the_window_slides(architecture):
    lines = [Line(f"n{at}:", (r" [a-c]{2,9}", r"( -?\d\d?){3}é?")[at % 2]) for at in range(14)]
    passages = [Passage("head\n", "earlier\n" * size, tuple(lines[:size])) for size in (0, 1, 14)]
    written = Writer(random_model(architecture), TOKENIZER, 48, medians=True)(passages)
    assert list(map(len, written)) == [0, 1, 14]
    for line, answer in zip(lines, written[2], strict=True):
        assert re.fullmatch(f"{line.grammar}\n", answer)


def test_a_batch_gives_what_plain_greedy_decoding_gives_each_passage():
    model, letters = random_model(), [TOKENIZER.token_to_id(letter) for letter in "abcdefgh"]
    prompts = ["x", " 12 -7 >", "a longer one:"]
    passages = [Passage("", "", (Line(prompt, "[a-h]{4}"),) * 2) for prompt in prompts]
    written = Writer(model, TOKENIZER, 48, medians=False)(passages)
    for prompt, answers in zip(prompts, written, strict=True):
        text = ""
        for _ in range(2):
            text += prompt
            for _ in range(4):
                ids = torch.tensor([[special_ids(TOKENIZER)[1], *TOKENIZER.encode(text).ids]])
                text += "abcdefgh"[model(ids).logits[0, -1, letters].argmax()]
            text += "\n"
        assert text == "".join(prompt + answer for answer in answers)


def test_numbers_are_decoded_as_a_median():
    model = random_model()
    model.lm_head = torch.nn.Linear(32, TOKENIZER.get_vocab_size())
    model.config.mlp_bias = True  # so that the plain decoder runs, which adds the head's bias
    with torch.no_grad():
        model.lm_head.weight.zero_()
        model.lm_head.bias.fill_(-30)
        for text, chance in {" -20": 0.3, " 3": 0.3, " 25": 0.4, "\n": 1}.items():
            model.lm_head.bias[TOKENIZER.encode(text).ids] = np.log(chance)
    passages = [Passage("", "", (Line("x", r" -?\d+"),))]
    assert Writer(model, TOKENIZER, 48, medians=True)(passages) == [[" 3\n"]]
    assert Writer(model, TOKENIZER, 48, medians=False)(passages) == [[" 25\n"]]


def test_a_grammar_that_cannot_be_kept_is_named():
    with pytest.raises(KilnlineError, match=r"'\(\?=a\)a'.*look-arounds"):
        Writer(random_model(), TOKENIZER, 48, False)([Passage("", "", (Line("", "(?=a)a"),))])


@pytest.fixture
def codec_of(tmp_path, monkeypatch):
    """The docs' codec, with more source after it."""
    monkeypatch.chdir(tmp_path)

    def load(more=""):
        (tmp_path / "places.py").write_text(FILES["places.py"] + more)
        return FunctionCodec("places:write", 2)

    yield load
    sys.modules.pop("places", None)
    sys.path[:] = [entry for entry in sys.path if entry != str(tmp_path)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("del read", "has no `read` beside it"),
        ("def write(scene): return 3", "returned int. Return the scene as text"),
        ("def read(text, scene): return scene.states[1:]", "found 6 frames .* a scene of 7"),
        ("def read(text, scene): return [[1]]", r"shape \(frames, bodies, 6\)"),
        ("LINE = 'x'\ndef read(text, scene): return scene.states", "which LINE does not match"),
    ],
)
def test_a_faulty_codec_is_named_before_any_training(codec_of, fault, message):
    with pytest.raises(KilnlineError, match=rf"places.py, line \d+: .*{message}"):
        codec_of(fault).document(SCENE)


def test_states_are_kept_up_to_the_line_that_read_cannot_follow(codec_of):
    codec = codec_of(
        "def read(text, scene):\n"
        "    places = np.array([line.split() for line in text.splitlines()[1:]], float)\n"
        "    return np.pad(places, ((0, 0), (0, 4))).reshape(-1, len(scene.bodies), 6)\n"
    )
    bodies = len(SCENE.bodies)
    true = codec.document(SCENE).splitlines(keepends=True)[1 + 4 * bodies :]

    def write(passages):
        assert passages[0].header == f"bodies {bodies}\n" and len(passages[0].lines) == 3 * bodies
        return [[*true[:-1], "junk\n"]]

    (states,) = codec.predict(write, [SCENE.first(4)], 3)
    np.testing.assert_allclose(states[:2, :, :2], SCENE.states[4:6, :, :2], atol=0.5)
    assert np.isnan(states[2]).all()


def test_the_docs_functions_train_and_only_free_decoding_loses_states(codec_of, tmp_path):
    codec_of()
    write_packed(tmp_path / "scenes", {"train": {"pinball": [0, 1, 2]}, "val": {"pinball": [3]}})
    project = Project(
        tmp_path,
        *(
            "physics.source=scenes",
            "physics.data.frames=95",
            "physics.tokenizer.codec=places:write",
        ),
        "physics.model={hidden: 16, mlp: 16, layers: 1, heads: 2}",
        "physics.train={steps: 2, batch_size: 2}",
    )
    project.run_here("physics")
    assert project.json("reports/physics/metrics.json")["missing_body_frames"] == 0
    assert "own, places:write" in (tmp_path / "data/physics/export/README.md").read_text()
    project.append("places.py", "PLACE = LINE\ndel LINE")
    project.replace("places.py", "{LINE}", "{PLACE}")
    del sys.modules["places"]
    project.run_here("physics", "link", "evaluate")
    assert project.json("reports/physics/metrics.json")["missing_body_frames"] > 0
