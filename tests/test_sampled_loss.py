"""`train.loss: sampled`, and the weight decay that keeps large tables from overfitting."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.engine.learner import Learner
from kilnline.engine.optimizers import build_optimizers
from kilnline.lm.architectures import built_in
from kilnline.lm.cost import SAMPLED_TOKENS
from kilnline.lm.models import checked_config
from kilnline.lm.sampled_loss import VocabularySampler, inclusion_chances, sampled_losses
from kilnline.lm.settings import LmSettings
from kilnline.project.params import load_params
from kilnline.tokens.packed import IGNORED, TARGET, Span, TokenFile, write_token_files
from tests.project import ROOT, Project
from tests.tiny import ALONE, BLOCK, tiny_objective, weights, write_tiny_tokens

VOCABULARY = 3000
ZIPF = 1 / np.arange(1, VOCABULARY + 1)
ZIPF /= ZIPF.sum()


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zipf")
    drawn = np.random.default_rng(0).choice(VOCABULARY, 20_000, p=ZIPF)
    span = Span(drawn, np.full(len(drawn), TARGET))
    validation = Span(span.tokens[:200], span.flags[:200])
    write_token_files(folder, {"train": [span], "val": [validation]}, BLOCK, VOCABULARY, 0)
    return folder


@pytest.fixture(scope="module")
def sampler(tokens):
    return VocabularySampler(TokenFile(tokens, "train"), VOCABULARY)


def objective_on(tokens, architecture="llama", options=None, **changes):
    shape = LmSettings(architecture, hidden=16, mlp=32, layers=1, heads=2, options=options or {})
    config = checked_config(shape, BLOCK, "model", vocab_size=VOCABULARY)
    torch.manual_seed(0)
    model = built_in(architecture).model_class(config)
    return tiny_objective(tokens, model, **{"loss": "sampled"} | changes)


@pytest.mark.parametrize("seed", range(5))
def test_chances_add_up_and_follow_the_weights_until_they_are_certain(seed):
    given = np.random.default_rng(seed).pareto(0.7, 200) + 0.01
    chances = inclusion_chances(given, 50)
    assert chances.sum() == pytest.approx(50) and chances.max() == 1
    scale = (chances / given)[chances < 1]
    assert scale == pytest.approx(scale[0]) and (scale[0] * given[chances == 1] >= 1).all()


def test_each_token_is_sampled_as_often_as_its_chance_says_and_never_twice(sampler):
    samples = sampler.samples(np.arange(10**7, 10**7 + 2000))
    assert samples.shape == (2000, SAMPLED_TOKENS) and (samples.diff() > 0).all()
    shares = samples.flatten().bincount(minlength=VOCABULARY) / len(samples)
    torch.testing.assert_close(shares, sampler.log_chances.exp(), atol=0.003, rtol=0)


def test_a_sample_of_every_token_gives_cross_entropy_and_its_gradients():
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 20, bias=False)
    hidden = torch.randn(3, 5, 8, requires_grad=True)
    labels = torch.randint(20, (3, 5))
    labels[0, :2] = IGNORED
    exact = F.cross_entropy(head(hidden).flatten(0, 1), labels.flatten(), reduction="none")
    everything = torch.arange(20).expand(3, 20)
    sampled = sampled_losses(head, hidden, labels, everything, torch.zeros(20))
    torch.testing.assert_close(sampled, exact)
    inputs = (hidden, head.weight)
    gradients = [torch.autograd.grad(losses.sum(), inputs) for losses in (sampled, exact)]
    torch.testing.assert_close(*gradients)


def test_the_true_probabilities_are_where_the_sampled_loss_rests(sampler):
    """Uncorrected, a sample that favours common tokens would push their logits down."""
    head = torch.nn.Linear(1, VOCABULARY, bias=False)
    head.weight.data = torch.tensor(ZIPF).log().float()[:, None]
    labels = torch.from_numpy(np.random.default_rng(1).choice(VOCABULARY, (500, 40), p=ZIPF))
    inputs = (head, torch.ones(500, 40, 1), labels, sampler.samples(np.arange(500)))

    def push_on_common_tokens(log_chances):
        sampled = sampled_losses(*inputs, log_chances)
        return torch.autograd.grad(sampled.mean(), head.weight)[0][:100].sum().abs()

    assert push_on_common_tokens(sampler.log_chances) < 0.01
    assert push_on_common_tokens(torch.zeros(VOCABULARY)) > 0.1
    estimate = sampled_losses(*inputs, sampler.log_chances).mean().item()
    exact = -np.log(ZIPF)[labels].mean()
    assert estimate == pytest.approx(exact, abs=0.01)


def test_a_pointer_learns_the_same_from_samples_as_from_the_whole_softmax(tokens):
    def loss_and_gradient(loss):
        objective, _ = objective_on(tokens, "conv", {"pair_buckets": 11}, loss=loss)
        assert bool(objective.sampler) == (loss == "sampled")
        pointer = objective.model.pointer
        torch.nn.init.normal_(pointer.proj.weight)  # so that it is used
        total = objective(objective.batch(0, range(200))).total
        return total.detach(), torch.autograd.grad(total, pointer.sentinel)[0]

    sampled, sampled_gradient = loss_and_gradient("sampled")
    whole, whole_gradient = loss_and_gradient("cross_entropy")
    torch.testing.assert_close(sampled, whole, rtol=1e-3, atol=0)
    assert (sampled_gradient - whole_gradient).norm() < 0.01 * whole_gradient.norm()


def test_micro_batches_change_nothing(tokens):
    def trained(accumulation):
        objective, settings = objective_on(tokens, optimizer="adamw", accumulation=accumulation)
        learner = Learner(objective, settings, ALONE)
        for step in range(3):
            learner.step(step)
        return weights(objective)

    torch.testing.assert_close(trained(1), trained(3), atol=1e-4, rtol=0)


def test_validation_is_exact_and_the_counted_work_is_the_samples(tokens):
    sampled, _ = objective_on(tokens)
    whole, _ = objective_on(tokens, loss="cross_entropy")
    assert sampled.sampler and not whole.sampler
    assert sampled.validate() == whole.validate()
    saved = whole.cost(4).row_flops - sampled.cost(4).row_flops
    assert saved == BLOCK * 6 * 16 * (VOCABULARY - SAMPLED_TOKENS)


def test_a_model_that_needs_all_logits_and_a_small_vocabulary_keep_the_whole_softmax(
    tokens, tmp_path
):
    with_dropout, _ = objective_on(tokens, options={"attention_dropout": 0.5})
    small, _ = tiny_objective(write_tiny_tokens(tmp_path), loss="sampled")
    assert not (with_dropout.sampler or small.sampler)


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "lion"])
@pytest.mark.parametrize(
    ("timescale", "decay"),
    [(0, 0.1), (100, 0.1), (0.8, 1.0), (0.01, 2.5)],  # an epoch has 125 steps
)
def test_the_decay_rises_until_weights_fade_within_the_timescale(
    tokens, optimizer, timescale, decay
):
    changes = {"optimizer": optimizer, "lr": 0.01, "batch_size": 5, "weight_decay": 0.1}
    optimizers = build_optimizers(*objective_on(tokens, max_timescale=timescale, **changes))
    decays = {group["weight_decay"] for one in optimizers for group in one.param_groups}
    assert decays == {decay, 0}


@pytest.mark.parametrize(
    ("change", "loss", "timescale"),
    [
        ("text.train.seed=1", "sampled", 0.35),
        ("text.train.weight_decay=0.2", "sampled", 0),
        ("text.model.checkpoint=distilbert/distilgpt2", "cross_entropy", 0),
    ],
)
def test_a_given_decay_is_exact_and_tuning_uses_neither(change, loss, timescale):
    train = load_params(ROOT, ["branches=[text]", change]).branches["text"].settings.train
    assert (train.loss, train.max_timescale) == (loss, timescale)


def test_a_run_records_the_loss_that_it_used_and_its_verdict_names_its_start(tmp_path, capsys):
    small = ("text.data.max_documents=600", "text.model.hidden=16", "text.evaluate.samples=0")
    project = Project(tmp_path, "branches=[text]", "preset=laptop", "text.train.steps=2", *small)

    def recorded_loss():
        training = TRAINING.read(tmp_path / "data/text/model" / TRAINING_FILE)
        return training["params"]["train"]["loss"]

    project.run_here(
        "text", "ingest", "tokenizer", "tokenize", "train", "evaluate", "export", "report"
    )
    assert recorded_loss() == "sampled" and "logits" not in capsys.readouterr().err
    assert "It did not start at random" in (tmp_path / "reports/text/index.html").read_text()

    project.set("text.model.options={attention_dropout: 0.1}")
    project.run_here("text", "train")
    assert recorded_loss() == "cross_entropy" and "works out all" in capsys.readouterr().err
