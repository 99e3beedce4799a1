"""`kilnline run --minutes`, its rule for sizes, and the rates that follow size."""

import re
from itertools import pairwise

import pytest

from kilnline.cli.main import main
from kilnline.engine.optimizers import rate_for_width
from kilnline.engine.settings import TrainSettings
from kilnline.lm.settings import ARCHITECTURES
from kilnline.lm.sizing import sized_for
from kilnline.project.params import load_params
from tests.project import ROOT, Project

TEXT = ("branches=[text]", "text.data.max_documents=400", "text.evaluate.samples=0")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("loss", ["cross_entropy", "sampled"])
def test_more_work_buys_a_larger_model_and_more_tokens(architecture, loss):
    plans = [sized_for(architecture, loss, 10.0**power) for power in range(10, 20)]
    for less, more in pairwise(plans):
        assert less.weights <= more.weights and less.tokens < more.tokens
    assert plans[0].shape.hidden < 64 and plans[-1].shape.hidden == 1024


@pytest.mark.parametrize(
    ("tokens", "batch"), [(1e5, 2048), (2e6, 2048), (3e6, 4096), (18e6, 4096), (1e9, 32768)]
)
def test_the_batch_grows_once_a_run_has_steps_to_spare(tokens, batch):
    assert sized_for("conv", "cross_entropy", 1e12)._replace(tokens=tokens).batch_tokens == batch


def test_only_a_model_that_samples_its_loss_gets_a_large_vocabulary_from_little_work():
    cases = [("llama", "sampled"), ("llama", "cross_entropy"), ("conv", "sampled")]
    assert [sized_for(*case, 1e13).vocab_size for case in cases] == [16_384, 2048, 16_384]


def test_a_small_corpus_is_passed_over_at_most_five_times():
    plenty = sized_for("conv", "cross_entropy", 1e14)
    little = sized_for("conv", "cross_entropy", 1e14, corpus_tokens=1e6)
    assert little.tokens <= 5e6 < plenty.tokens and little.weights > plenty.weights


@pytest.mark.parametrize(
    ("optimizer", "rates"),
    [("muon", [0.012, 0.012, 0.006]), ("adamw", [0.006, 0.006, 0.0015]), ("a:b", [0.006] * 3)],
)
def test_a_wider_model_gets_a_lower_rate(optimizer, rates):
    assert [rate_for_width(TrainSettings(optimizer), width) for width in (32, 128, 512)] == rates


def test_tuning_has_a_length_of_its_own_unless_one_is_given():
    def train(*overrides):
        return load_params(ROOT, ["branches=[text]", *overrides]).branches["text"].settings.train

    tuning = "text.model.checkpoint=distilbert/distilgpt2"
    assert train(tuning).steps == 600 < train().steps and train(tuning).max_epochs == 100
    given = train(tuning, "text.train.steps=7")
    assert given.steps == 7 and given.max_epochs is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--minutes", "0"], "--minutes: found 0"),
        (["--minutes", "nan"], "--minutes: found nan"),
        (["--minutes", "1", "--set", "text.train.epochs=2"], "and so does text.train.epochs"),
    ],
)
def test_a_plan_that_cannot_be_made_is_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(Project(tmp_path, *TEXT).root)
    assert main(["run", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_plan_is_ordinary_overrides_and_is_made_once(tmp_path):
    project = Project(tmp_path, *TEXT, "preset=laptop", "text.tokenizer.vocab_size=300")
    command = ("run", "--target", "train")
    first, again = (project.kilnline(*command, "--minutes", "0.03").stdout for _ in range(2))
    plan = re.search(r"^plan: (--set .*)", first, re.MULTILINE)[1]
    assert "text.model.hidden=" in plan and "text.train.steps=" in plan
    planned = load_params(project.root, plan.split()[1::2]).branches["text"].settings
    assert (
        planned.model.architecture == project.params().branches["text"].settings.model.architecture
    )
    assert "vocab_size" not in plan  # the user's own choice stays
    assert "train@text: done" in first and plan in again
    for output in (again, project.kilnline(*command, *plan.split()).stdout):
        assert "train@text: done" not in output
