"""Users' own architectures, optimisers, metrics, codecs and environments."""

import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from kilnline.branches.physics.sources.packing import scene_text
from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.engine.learner import Learner
from kilnline.engine.loop import train
from kilnline.lm.decoding import Decoder, PlainDecoder, decoder_for
from kilnline.lm.forward import Pass, perturbed_copy
from kilnline.lm.hf_engine import train_with_trainer
from kilnline.lm.models import hidden_matrices, load_model, save_model
from kilnline.lm.objective import mean_loss
from tests.examples import FILES, PAGE, write_examples
from tests.faults.__main__ import BRANCHES as TINY
from tests.project import STAGES, Project
from tests.scenes import simulated
from tests.tiny import (
    ALONE,
    EVERY_STEP,
    QUIET,
    interrupt,
    loss_of_each_document,
    tiny_model,
    tiny_objective,
    weights,
    write_tiny_tokens,
)

STOCK = """
import transformers as t

def gpt2(vocab_size, block_size):
    shape = dict(n_embd=16, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2)
    return t.GPT2LMHeadModel(t.GPT2Config(vocab_size=vocab_size, n_positions=block_size, **shape))

def mixtral(vocab_size, block_size):
    shape = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_local_experts=4)
    heads = dict(num_attention_heads=2, num_key_value_heads=1)
    return t.MixtralForCausalLM(t.MixtralConfig(vocab_size=vocab_size, **shape, **heads))

def mamba(vocab_size, block_size):
    config = t.MambaConfig(vocab_size=vocab_size, hidden_size=8, num_hidden_layers=1)
    return t.MambaForCausalLM(config)
"""
# No cache, no mask and no positions. It has a buffer that training moves, and an unused weight.
OWN = """
import torch
import lab.mixing as mixing
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput
from .sizes import (
    WIDTH,
)

class Config(PretrainedConfig):
    model_type = "running_mean"

class Net(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.words = torch.nn.Embedding(config.vocab_size, WIDTH)
        self.mix = torch.nn.Linear(2 * WIDTH, WIDTH)
        self.spare = torch.nn.Linear(2, 2)
        self.out = torch.nn.Linear(WIDTH, config.vocab_size)
        self.register_buffer("drift", torch.zeros(()))
        self.post_init()

    def forward(self, input_ids):
        x = self.words(input_ids)
        self.drift += 0.001 * self.training
        x = self.mix(torch.cat([x, mixing.running_mean(x)], -1)).tanh()
        return CausalLMOutput(logits=self.out(x + self.drift))

def build(vocab_size, block_size):
    return Net(Config(vocab_size=vocab_size))
"""
MIXING = """
import torch
def running_mean(x):
    return x.cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]
"""
# State of every kind, some of it where a state dict does not look.
ODD_OPTIMISER = """
import torch

class Odd(torch.optim.Optimizer):
    calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["travelled"] += group["lr"]
            for weight in (one for one in group["params"] if one.grad is not None):
                state = self.state[weight]
                state["last"] = [*state.get("last", [])[-1:], weight.grad.clone()]
                state["count"] = state.get("count", 0) + 1
                state["rose"] = state.get("rose", torch.tensor(True)) ^ (weight.grad > 0)
                size = group["lr"] * (1 + group["travelled"]) / (self.calls + state["count"])
                weight.sub_(group["shape"](sum(state["last"])) * (1 + state["rose"]), alpha=size)

def build(model, lr):
    first, *others = model.parameters()
    groups = [{"params": [first], "lr": lr / 10}, {"params": others}]
    return Odd(groups, {"lr": lr, "travelled": 0.0, "shape": torch.sign})
"""
MODELS = ("stock:gpt2", "stock:mixtral", "stock:mamba", "lab.nets:build", "ungated:build")


def write_plugins(root):
    write_examples(root)
    (root / "lab").mkdir()
    files = {"stock": STOCK, "odd": ODD_OPTIMISER, "lab/nets": OWN, "lab/mixing": MIXING}
    for name, source in (files | {"lab/sizes": "WIDTH = 16"}).items():
        (root / f"{name}.py").write_text(source)


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """The current folder. What a test imports from it is forgotten afterwards."""
    folder = tmp_path / "project"
    folder.mkdir()
    write_plugins(folder)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield folder
    for name, module in list(sys.modules.items()):
        if name == "lab" or str(getattr(module, "__dict__", {}).get("__file__")).startswith(
            str(folder)
        ):
            del sys.modules[name]


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tiny_tokens(tmp_path_factory.mktemp("tokens"))


@pytest.mark.parametrize("name", MODELS)
def test_any_causal_model_is_trained_and_scored_on_documents_apart(tokens, tmp_path, name):
    objective, settings = tiny_objective(tokens, tiny_model(name), steps=30, lr=0.02)
    before = objective.validate()["loss"]
    history = train(objective, settings, QUIET, tmp_path / "run")
    assert history.validation[-1]["loss"] < 0.8 * before
    assert ("balance" in history.train[0]) == (name == "stock:mixtral")
    assert (objective.forward_pass is Pass.APART) == (name in ("stock:mamba", "lab.nets:build"))
    save_model(objective.model, tmp_path / "model")
    expected = loss_of_each_document(load_model(tmp_path / "model"), objective.val_file)
    assert mean_loss(objective.model, objective.val_file) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_any_causal_model_decodes_padded_prompts(name):
    model, prompts = perturbed_copy(tiny_model(name)), torch.randint(3, 250, (2, 7))
    decoder = decoder_for(model)(prompts[:, :6], torch.arange(6) >= torch.tensor([[0], [4]]))
    decoder.keep(torch.tensor([1]))
    decoder.advance(prompts[1:, 6])
    expected = model(input_ids=prompts[1:, 4:]).logits[:, -1]
    torch.testing.assert_close(decoder.logits, expected, atol=1e-4, rtol=1e-4)
    assert isinstance(decoder, PlainDecoder if name == "lab.nets:build" else Decoder | PlainDecoder)


def test_muon_leaves_a_plugins_embeddings_and_head_to_adamw():
    assert list(hidden_matrices(tiny_model("lab.nets:build"))) == ["mix.weight", "spare.weight"]
    assert all(".h." in name for name in hidden_matrices(tiny_model("stock:gpt2")))


@pytest.mark.parametrize(
    ("engine", "optimizer"), [(train, "odd:build"), (train_with_trainer, "signum:build")]
)
def test_a_resumed_plugin_has_the_same_bits(tokens, tmp_path, engine, optimizer, capsys):
    def fresh():
        return tiny_objective(tokens, tiny_model("lab.nets:build"), optimizer=optimizer)

    (whole, settings), (broken, _), (resumed, _) = fresh(), fresh(), fresh()
    engine(whole, settings, QUIET, tmp_path / "whole")
    interrupt(broken, at=7)
    with pytest.raises(KeyboardInterrupt):
        engine(broken, settings, EVERY_STEP, tmp_path / "broken")
    engine(resumed, settings, QUIET, tmp_path / "broken")
    assert "resuming" in capsys.readouterr().err
    assert torch.equal(weights(resumed), weights(whole))
    assert resumed.model.drift == whole.model.drift > 0


def test_the_schedule_keeps_each_groups_own_rate(tokens):
    objective, settings = tiny_objective(tokens, optimizer="odd:build", lr=0.1, steps=4)
    learner = Learner(objective, settings, ALONE)
    learner.step(2)
    rates = [group["lr"] for group in learner.optimizers[0].param_groups]
    assert rates == pytest.approx([0.005, 0.05])


@pytest.mark.slow
def test_an_export_carries_its_class_and_runs_only_where_trusted(
    root, tmp_path, monkeypatch, capsys
):
    own = ("text.model.architecture=lab.nets:build", "text.evaluate.metrics=[probes:first_word]")
    project = Project(root, "branches=[text]", *TINY["text"][0], *own, "text.evaluate.samples=1")
    project.run_here("text")
    assert 0 <= project.json("reports/text/metrics.json")["extra"]["first_word"] <= 1
    assert "first_word" in (root / "reports/text/index.html").read_text()
    export = shutil.copytree(root / "data/text/export", tmp_path / "elsewhere/export")
    generate = ["generate", str(export), "The", "--max-tokens", "200", "--temperature", "0"]
    capsys.readouterr()
    assert main(generate) == 0
    written = capsys.readouterr().out

    card = (export / "README.md").read_text().split("```python")[1].split("```")[0]
    example = f"import sys; sys.modules['kilnline'] = None\n{card}"
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=export, text=True)
    assert printed.strip() and written.startswith(printed.strip())

    (export / "modeling_lab_mixing.py").write_text(f"{MIXING}\nprint('edited')")
    assert main(generate) == 1
    assert capsys.readouterr().out == ""
    monkeypatch.chdir(export.parent)
    assert main(generate) == 1 and "add --trust-remote-code" in capsys.readouterr().err
    assert main([*generate, "--trust-remote-code"]) == 0
    assert capsys.readouterr().out == f"edited\n{written}"


@pytest.mark.slow
def test_plugins_train_on_two_processes_as_on_one(root):
    (root / "lab/nets.py").write_text(OWN.replace("0.001 * self.training", "0"))
    (root / "plain.py").write_text(
        "import torch\ndef build(model, lr):\n return torch.optim.SGD(model.parameters(), 1.0)"
    )
    own = ("text.model.architecture=lab.nets:build", "text.train.optimizer=plain:build")
    project = Project(
        root, "branches=[text]", *TINY["text"][0], *own, "text.train.precision=float32"
    )
    project.run_here("text", *STAGES[:4])
    alone = load_file(root / "data/text/model/model.safetensors")
    shutil.rmtree(root / ".kilnline")
    project.set("runtime.processes=2")
    assert "resuming" not in project.run(sys.executable, "-m", "tasks", "text", "train").stdout
    together = load_file(root / "data/text/model/model.safetensors")
    torch.testing.assert_close(together, alone, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_a_plugin_architecture_predicts_and_scores_scenes(root, tmp_path, monkeypatch, capsys):
    (root / "mine.py").write_text("def count(scenes, predictor):\n return {'n': len(scenes)}")
    own = ("physics.model.architecture=lab.nets:build", "physics.evaluate.metrics=[mine:count]")
    project = Project(root, *TINY["physics"][0], *own)
    project.run_here("physics", *STAGES[:-1])
    metrics = project.json("reports/physics/metrics.json")
    assert metrics["extra"] == {"n": metrics["seen"]["scenes"] + metrics["unseen"]["scenes"]}
    (tmp_path / "a.jsonl").write_text(scene_text(simulated("pinball")))
    monkeypatch.chdir(tmp_path)
    score = ["score", str(root / "data/physics/export"), "a.jsonl", "--json"]
    assert main(score) == 1 and main([*score, "--trust-remote-code"]) == 0


@pytest.mark.slow
def test_the_docs_codec_trains_scores_and_predicts(root, tmp_path, monkeypatch, capsys):
    own = ("physics.tokenizer.codec=falling:Falling", "physics.tokenize.block_size=16")
    project = Project(root, *TINY["physics"][0], *own, "physics.data.frames=100")
    project.set("physics.train={steps: 150, batch_size: 32}")
    project.run_here("physics")
    errors = project.json("reports/physics/metrics.json")["seen"]["pixels"]
    assert errors["model"] < 0.9 * errors["untrained"]
    (tmp_path / "a.jsonl").write_text(scene_text(simulated("projectile")))
    predict = ["predict", str(root / "data/physics/export"), str(tmp_path / "a.jsonl")]
    predict += ["--frames", "3", "--out", str(tmp_path / "out")]
    assert main(predict) == 0 and "has changed" not in capsys.readouterr().err
    assert len((tmp_path / "out/a.jsonl").read_text().splitlines()) == 4
    project.append("falling.py", "EDITED = 1")
    assert main(predict) == 0 and "falling:Falling has changed" in capsys.readouterr().err
    project.set("physics.tokenize.block_size=4")
    with pytest.raises(
        KilnlineError, match=r"block_size: the codec wrote a document of \d+ tokens"
    ):
        project.run_here("physics", "tokenize")
    monkeypatch.chdir(tmp_path)
    assert main(predict) == 1 and "has no file falling.py" in capsys.readouterr().err


@pytest.mark.slow
def test_the_docs_environment_is_learnt(root):
    (root / "mine.py").write_text(
        "def flagged(observations, answers):\n"
        " return sum('FLAG' in answer for answer in answers) / len(observations)"
    )
    project = Project(root, "branches=[agent]", "agent.source=limits:Limits", *TINY["agent"][0][:2])
    project.set("agent.train={steps: 60, batch_size: 16, warm_steps: 60, validation_cases: 3}")
    project.set("agent.evaluate={unconstrained_cases: 0, metrics: [mine:flagged]}")
    project.run_here("agent")
    metrics = project.json("reports/agent/metrics.json")
    assert metrics["reward"] == 1 and 0 < metrics["extra"]["flagged"] < 1


def test_the_mae_takes_an_optimiser_and_a_metric(root):
    (root / "mine.py").write_text(
        "def error(model, batches):\n"
        " outputs = [model(**batch) for batch in batches]\n"
        " return sum(one.error for one in outputs) / sum(one.scored for one in outputs)"
    )
    own = ("mae.train.optimizer=signum:build", "mae.evaluate.metrics=[mine:error]")
    project = Project(root, "branches=[mae]", *TINY["mae"][0], *own)
    project.run_here("mae", *STAGES[:5])
    metrics = project.json("reports/mae/metrics.json")
    assert metrics["extra"]["error"] == pytest.approx(metrics["masked_patch_mse"], rel=0.05)


_LLAMA = """import torch, transformers as t
def llama(vocab_size, kind=t.LlamaForCausalLM):
    shape = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    return kind(t.LlamaConfig(vocab_size=vocab_size, **shape))
"""
_BUILD = f"{_LLAMA}def build(vocab_size, block_size):\n    "
_SWAPPED = "m = llama(vocab_size); m.model.layers[0].mlp.act_fn = torch.nn.Tanh(); return m"
_BERT = "t.BertConfig(vocab_size=vocab_size, hidden_size=8, num_attention_heads=2)"


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (f"{_BUILD}return lama(1)", r"bad\.py, line 6, in build: NameError.*\n +return lama"),
        (f"{_BUILD}return llama('x')", r"(?s)bad\.py, line 4, in llama.*from bad\.py, line 6"),
        (f"{_BUILD}return (", r"bad\.py, line 6: SyntaxError"),
        ("import absent_package\ndef build(): ...", r"bad\.py, line 1.*No module named"),
        ("def make(): ...", "bad.py has no build. It defines make"),
        (
            "def build(size): ...",
            r"bad\.py, line 1: bad:build is called with \(vocab_size=\.\.\., ",
        ),
        ("from os import system as build", "not a function or class that the project defines"),
        (f"{_BUILD}return torch.nn.Linear(1, 1)", r"bad\.py, line 5: bad:build returned Linear"),
        (f"{_BUILD}return llama(50)", "has vocab_size 50, but the tokenizer has"),
        (f"{_BUILD}return llama(vocab_size, t.LlamaModel)", "has no `logits`"),
        (f"{_BUILD}return t.BertForMaskedLM({_BERT})", "depend on later tokens"),
        (f"{_BUILD}{_SWAPPED}", "not the same once it is saved and loaded: it gives other"),
        (
            f"{_BUILD}class Own(t.LlamaForCausalLM): ...\n    return llama(vocab_size, Own)",
            "class Own, which an export could not load",
        ),
    ],
)
def test_a_broken_architecture_is_pointed_to(root, source, said):
    (root / "bad.py").write_text(source)
    with pytest.raises(KilnlineError, match=said):
        tiny_model("bad:build")


@pytest.mark.parametrize(
    ("key", "source", "said"),
    [
        ("train.optimizer=bad:f", "def f(model, lr): return 1", "line 1: bad:f returned int"),
        (
            "train.optimizer=bad:f",
            FILES["signum.py"].replace("build", "f").replace('["beta"]', '["beat"]'),
            r"bad\.py, line 12, in step: KeyError: 'beat'",
        ),
        (
            "train.optimizer=bad:f",
            "import importlib\nf_ = importlib.import_module('signum')\n"
            "def f(model, lr): return f_.build(model, lr)",
            r"signum\.py was loaded without an import statement",
        ),
        ("evaluate.metrics=[bad:f]", "def f(texts): ...", "takes 'texts'. Choose .*documents"),
        ("evaluate.metrics=[bad:f]", "def f(): return 'high'", "returned 'high'"),
        ("evaluate.metrics=[bad:f]", "def f(): open('absent')", r"bad\.py, line 1, in f: FileNot"),
    ],
)
@pytest.mark.slow
def test_other_broken_plugins_are_pointed_to(root, key, source, said):
    (root / "bad.py").write_text(source)
    project = Project(
        root, "branches=[text]", *TINY["text"][0], "text.train.steps=1", f"text.{key}"
    )
    with pytest.raises(KilnlineError, match=said):
        project.run_here("text", *STAGES[:5])


@pytest.mark.parametrize(
    "name", ["os:system", "kilnline.lm.models:load_model", "tasks.text:train", "json:loads"]
)
def test_a_name_reaches_nothing_outside_the_project(root, name, capsys):
    Project(root)
    (root / "json.py").write_text("def loads(): ...")
    assert main(["check", "--set", f"physics.train.optimizer={name}"]) == 1
    said = "also the name of an installed module" if "json" in name else "project has no file"
    assert said in capsys.readouterr().err


def test_the_docs_error_is_the_real_one(root):
    (root / "ungated.py").write_text(FILES["ungated.py"].replace(": width,", ": widht,"))
    with pytest.raises(KilnlineError) as raised:
        tiny_model("ungated:build")
    assert f"error: {raised.value}\n```" in PAGE
