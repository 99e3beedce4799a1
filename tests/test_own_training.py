"""Users' own losses and schedules, and the weights that `train.save_every` keeps."""

import csv
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from kilnline.branches.physics.sources.packing import scene_text
from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError, SettingError
from kilnline.core.locations import missing_model, model_location
from kilnline.engine.checkpoints import Checkpoints
from kilnline.engine.learner import Learner
from kilnline.engine.loop import train
from kilnline.engine.saved_steps import SavedSteps
from kilnline.engine.schedules import Schedule
from kilnline.engine.settings import TrainSettings
from kilnline.lm.hf_engine import train_with_trainer
from kilnline.lm.settings import LmTrainSettings
from kilnline.scoring.lineage import read_lineage
from kilnline.tokens.packed import IGNORED
from tests.examples import commands_naming
from tests.faults.__main__ import BRANCHES as TINY
from tests.project import Project
from tests.scenes import simulated
from tests.test_plugins import root, tokens  # noqa: F401
from tests.tiny import (
    ALONE,
    EVERY_STEP,
    QUIET,
    interrupt,
    perturbed_model,
    tiny_model,
    tiny_objective,
    weights,
    write_corpus,
)

# ruff: noqa: F811
LOSSES = """
import torch.nn.functional as F

def doubled(logits, targets):
    assert logits.ndim == 2 and targets.min() >= 0
    return 2 * F.cross_entropy(logits, targets, reduction="none")

def mean(logits, targets):
    return F.cross_entropy(logits, targets)

def detached(logits, targets):
    return doubled(logits.detach(), targets)
"""
WITH_LOSS = """
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

class Net(LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **options):
        output = super().forward(input_ids, labels=labels, **options)
        term = self.config.weight * output.logits.logsumexp(-1).square().mean()
        {line}
        return output

def build(vocab_size, block_size, weight):
    shape = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    return Net(LlamaConfig(vocab_size=vocab_size, weight=weight, **shape))
"""


def loss_and_gradients(tokens, architecture, **changes):
    torch.manual_seed(0)
    objective, _ = tiny_objective(tokens, perturbed_model(architecture), **changes)
    batch = objective.batch(0, range(3))
    batch["labels"][:, :5] = IGNORED  # as a prompt is
    loss = objective(batch)
    (loss.total if loss.penalty is None else loss.total + loss.penalty).backward()
    return loss, objective.model.lm_head.weight.grad


@pytest.mark.parametrize("architecture", ["llama", "moe", "conv"])
def test_an_own_loss_gives_the_gradient_and_cross_entropy_is_logged(root, tokens, architecture):
    (root / "losses.py").write_text(LOSSES)
    plain, plain_gradient = loss_and_gradients(tokens, architecture)
    own, gradient = loss_and_gradients(tokens, architecture, loss="losses:doubled")
    torch.testing.assert_close(own.total, plain.total)
    torch.testing.assert_close(own.logged["own_loss"], 2 * plain.total / plain.terms)
    torch.testing.assert_close(gradient, 2 * plain_gradient, atol=1e-3, rtol=1e-3)
    assert ("balance" in own.logged) == (architecture == "moe")


@pytest.mark.parametrize(
    ("name", "problem"), [("mean", "one loss a token"), ("detached", "without a gradient")]
)
def test_a_loss_that_cannot_train_is_refused_at_its_line(root, tokens, name, problem):
    (root / "losses.py").write_text(LOSSES)
    objective, settings = tiny_objective(tokens, loss=f"losses:{name}")
    with pytest.raises(KilnlineError, match=rf"losses.py, line \d+: losses:{name} .*{problem}"):
        Learner(objective, settings, ALONE).step(0)


def test_the_trainer_refuses_an_own_loss():
    with pytest.raises(SettingError, match=r"Set train\.engine to ours"):
        LmTrainSettings(engine="hf", loss="recipe:z_loss")


@pytest.mark.parametrize(
    "line",
    [
        "if labels is not None: output.loss = output.loss + term",
        "if labels is not None and self.training: output.loss = output.loss + term",
        "output['aux_loss'] = term",
    ],
)
def test_a_model_with_a_loss_of_its_own_is_refused(root, line):
    (root / "extra.py").write_text(WITH_LOSS.format(line=line))
    with pytest.raises(KilnlineError, match=r"a loss of its own.*train\.loss"):
        tiny_model("extra:build", options={"weight": 1e-5})
    assert tiny_model("extra:build", options={"weight": 0}).config.weight == 0


def test_the_manuals_loss_and_schedule_are_logged_and_resume_to_the_same_bits(tokens, tmp_path):
    def run(name, runtime=QUIET, stop=None, **changes):
        objective, settings = tiny_objective(tokens, tiny_model(layers=1), **changes)
        if stop:
            interrupt(objective, stop)
        train(objective, settings, runtime, Checkpoints(tmp_path / name, reports=tmp_path))
        return weights(objective)

    own = {"loss": "recipe:z_loss", "schedule": "recipe:inverse_root"}
    without_z_loss = run("plain", schedule=own["schedule"])
    whole = run("whole", **own)
    with pytest.raises(KeyboardInterrupt):
        run("broken", EVERY_STEP, stop=7, **own)
    assert torch.equal(run("broken", **own), whole)
    assert not torch.equal(whole, without_z_loss)
    with (tmp_path / "loss.csv").open() as file:
        first, *_, last = csv.DictReader(file)
    assert float(first["own_loss"]) - float(first["loss"]) == pytest.approx(0.0033, abs=2e-4)
    assert float(last["learning_rate"]) == pytest.approx(0.012 * (1 / 12) ** 0.5, rel=1e-5)


@pytest.mark.parametrize("engine", [train, train_with_trainer])
def test_an_own_schedule_sets_the_rate_of_each_step(root, tokens, tmp_path, engine):
    (root / "rates.py").write_text("def falling(step, steps):\n    return 1 - step / steps")
    results = []
    for number, changes in enumerate([{"schedule": "rates:falling"}, {"warmup": 0.0}]):
        objective, settings = tiny_objective(tokens, tiny_model(layers=1), steps=4, **changes)
        engine(objective, settings, QUIET, tmp_path / str(number))
        results.append(weights(objective))
    assert torch.equal(*results)


@pytest.mark.parametrize("value", ["None", "-0.1", "float('nan')"])
def test_a_bad_rate_is_refused_before_the_first_step(root, value):
    (root / "rates.py").write_text(f"def late(step, steps):\n    return {value} if step > 8 else 1")
    with pytest.raises(KilnlineError, match=r"rates.py, line 1: .* for step 9 of 10"):
        Schedule(TrainSettings(schedule="rates:late"), 10)


class Saving:
    """Trains with a rate that does not depend on the run's length."""

    def __init__(self, tokens, tmp_path):
        self.tokens = tokens
        self.folder = tmp_path

    def train(self, place, engine=train, runtime=QUIET, stop=None, **changes):
        changes = {"steps": 5, "schedule": "constant", "warmup": 0.0, "ema": 0.5} | changes
        self.objective, settings = tiny_objective(self.tokens, tiny_model(layers=1), **changes)
        if stop:
            interrupt(self.objective, stop)
        place = self.folder / place if isinstance(place, str) else place
        self.steps = engine(self.objective, settings, runtime, place).steps
        return weights(self.objective)

    def kept(self, name):
        found = {}

        def save(folder):
            found[folder.name] = weights(self.objective)

        output = self.folder / "model"
        shutil.rmtree(output, ignore_errors=True)
        saved_steps = SavedSteps(self.folder / name, 2)
        saved_steps.write_models(self.objective.model, self.steps, output, save)
        return found


@pytest.mark.parametrize("engine", [train, train_with_trainer])
def test_saved_steps_are_the_shorter_runs_and_outlive_a_resume(tokens, tmp_path, engine, capsys):
    saving = Saving(tokens, tmp_path)
    expected = {str(steps): saving.train(f"to-{steps}", engine, steps=steps) for steps in (2, 4, 5)}
    final = expected.pop("5")
    with pytest.raises(KeyboardInterrupt):
        saving.train("run", engine, EVERY_STEP, stop=4, save_every=2)
    saving.train("run", engine, save_every=2)
    assert "resuming" in capsys.readouterr().err
    torch.testing.assert_close(saving.kept("run"), expected, rtol=0, atol=0)
    assert torch.equal(weights(saving.objective), final)

    Checkpoints(tmp_path / "run/steps").at(2).write_bytes(b"damaged")
    with pytest.raises(KilnlineError, match=r"step 2 .* Run again"):
        saving.kept("run")
    saving.train("run", engine, save_every=2)
    assert "starting afresh" in capsys.readouterr().err
    torch.testing.assert_close(saving.kept("run"), expected, rtol=0, atol=0)


def test_a_longer_run_takes_over_the_saved_steps_that_it_shares(tokens, tmp_path, capsys):
    saving = Saving(tokens, tmp_path)
    saving.train("short", save_every=2)
    shared = saving.kept("short")
    longer = Checkpoints(tmp_path / "long", relatives=(tmp_path / "short",))
    last = saving.train(longer, steps=6, save_every=2)
    assert "resuming at step 5, the last checkpoint" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "short")
    torch.testing.assert_close(saving.kept("long"), shared | {"6": last}, rtol=0, atol=0)
    capsys.readouterr()
    (tmp_path / "long/steps").rename(tmp_path / "gone")
    saving.train(
        replace(longer, folder=tmp_path / "x", relatives=(tmp_path / "long",)),
        steps=7,
        save_every=2,
    )
    assert "resuming" not in capsys.readouterr().err


def test_names_stand_for_exports_trained_models_and_saved_steps(root):
    runs = ".kilnline/runs"
    for folder in (
        f"{runs}/done/data/text/export",
        f"{runs}/done/data/text/model/steps/20",
        f"{runs}/done/data/text/model/steps/100",
        f"{runs}/stopped/data/text/model",
        "odd@5",
    ):
        (root / folder).mkdir(parents=True)
        (root / folder / "config.json").write_text("{}")
    (root / runs / "done/params.yaml").write_text("branches: [text]")
    (root / runs / "chain").mkdir()
    for project in (root, root / runs / "chain"):
        (project / "params.yaml").write_text(
            "branches: [base, fine-tuned, mae]\nbase: {kind: text}\nfine-tuned: {kind: text}"
        )
    expected = {
        "done": f"{runs}/done/data/text/export",
        "done@20": f"{runs}/done/data/text/model/steps/20",
        f"{runs}/done@20": f"{runs}/done/data/text/model/steps/20",
        "stopped": f"{runs}/stopped/data/text/model",
        "chain@3": f"{runs}/chain/data/fine-tuned/model/steps/3",
        "base": "data/base/export",
        "fine-tuned@3": "data/fine-tuned/model/steps/3",
        "odd@5": "odd@5",
        "owner/done@20": None,
        "hf://owner/done@20": None,
    }
    assert {name: model_location(name, "text") for name in expected} == expected
    assert "Choose among the steps 20, 100." in missing_model("done@30", "text")
    assert "train.save_every" in missing_model("stopped@30", "text")
    assert "neither a folder nor a run" in missing_model("absent@30", "text")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["physics", "mae", "agent"])
def test_every_kind_takes_a_schedule_and_keeps_steps_that_commands_open(root, capsys, kind):
    changes = (
        f"{kind}.train={{steps: 2, epochs: auto, save_every: 1, schedule: 'recipe:inverse_root'}}"
    )
    project = Project(root, f"branches=[{kind}]", *TINY[kind][0], changes)
    project.run_here(kind, "ingest", "tokenizer", "tokenize", "train")
    assert "schedule recipe:inverse_root" in capsys.readouterr().err
    model = root / "data" / kind / "model"
    folders = (model / "steps/1", model / "steps/2", model)
    first, second, final = ((folder / "model.safetensors").read_bytes() for folder in folders)
    assert first != second == final

    (root / "scene.jsonl").write_text(scene_text(simulated("pinball")))
    commands = {
        "physics": ["score", "physics@1", "scene.jsonl", "--json"],
        "mae": ["score", "mae@1", "builtin", "--json"],
        "agent": ["generate", "agent@1", "The"],
    }
    assert main(commands[kind]) == 0
    if kind != "agent":
        shutil.copytree(root / "data", root / ".kilnline/runs/early/data")
        project.set(f"{kind}.model.checkpoint=early@1")
        project.run_here(kind, "ingest", "tokenizer", "tokenize", "train")
        assert "starting from early@1" in capsys.readouterr().err
    if kind == "physics":
        earlier = project.json("data/physics/dataset/trained_scenes.json")
        assert earlier["is_complete"] and earlier["motion_ids"]
    if kind == "mae":
        assert len(read_lineage(root / "data/mae/tokenizer").records) == 1


@pytest.mark.slow
def test_the_manuals_runs_keep_steps_to_score_and_to_start_from(root, capsys):
    project = Project(
        root,
        "branches=[text]",
        "text.source=corpus.txt",
        *TINY["text"][0],
        "text={tokenizer: {vocab_size: 300}, tokenize: {block_size: 32}}",
        "text.train={loss: 'recipe:z_loss', schedule: 'recipe:inverse_root', batch_size: 4}",
    )
    write_corpus(root / "corpus.txt")
    run, generate = commands_naming("stepped")
    project.run(*run, "--set", "runtime.processes=2", "--set", "runtime.parallelism=fsdp")
    assert main(generate[1:]) == 0
    capsys.readouterr()
    assert main(["score", "stepped", "stepped@20", "stepped@40", "corpus.txt", "--json"]) == 0
    whole, early, late = json.loads(capsys.readouterr().out)
    assert early["loss"] > late["loss"] == whole["loss"]
    assert early["trained_on_documents"] == whole["trained_on_documents"] > 150

    # A later branch starts from an earlier one's step, here with a LoRA that each step merges.
    project.set(
        "branches=[text, tuned]",
        "text.train.save_every=20",
        "tuned={kind: text, source: corpus.txt, model: {checkpoint: text@20, lora_rank: 2}}",
        "tuned={tokenize: {block_size: 32}, train: {steps: 2, batch_size: 2, save_every: 1}}",
    )
    project.kilnline(
        "run", "--name", "chain", "--set", "text.train.seed=1", "--target", "train@tuned"
    )
    data = root / ".kilnline/runs/chain/data"
    assert not any(path.is_dir() for path in (data / "text/export").iterdir())
    assert (data / "tuned/tokenizer/lineage.index").is_file()
    start, step, last, final = (
        load_file(data / folder / "model.safetensors")
        for folder in (
            "text/model/steps/20",
            "tuned/model/steps/1",
            "tuned/model/steps/2",
            "tuned/model",
        )
    )
    assert torch.equal(start["lm_head.weight"], final["lm_head.weight"])
    torch.testing.assert_close(last, final, rtol=0, atol=0)
    assert step.keys() == start.keys() and not all(map(torch.equal, step.values(), last.values()))

    fingerprint = project.json(".kilnline/runs/chain/data/text/fingerprints/train.json")
    assert "recipe.py" in fingerprint["code"]
