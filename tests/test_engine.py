import itertools
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._inductor import config as inductor

from kilnline.core import progress
from kilnline.core.errors import KilnlineError
from kilnline.engine import devices
from kilnline.engine.checkpoints import Checkpoints
from kilnline.engine.learner import Learner
from kilnline.engine.loop import train
from kilnline.engine.objective import shuffled_rows
from kilnline.engine.optimizers import build_optimizers
from kilnline.engine.optimizers.lion import Lion
from kilnline.engine.optimizers.muon import orthogonalise
from kilnline.engine.schedules import lr_share, total_steps
from kilnline.engine.settings import TrainSettings
from kilnline.engine.snapshots import Stored
from kilnline.lm.hf_engine import train_with_trainer
from kilnline.tokens.packed import START
from tests.tiny import (
    ALONE,
    ARCHITECTURES,
    BLOCK,
    EVERY_STEP,
    OPTIMIZERS,
    QUIET,
    interrupt,
    perturbed_model,
    tiny_model,
    tiny_objective,
    weights,
    write_tiny_tokens,
)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tiny_tokens(tmp_path_factory.mktemp("tokens"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_learns_with_every_optimiser(tokens, tmp_path, architecture, optimizer):
    objective, settings = tiny_objective(
        tokens, tiny_model(architecture), optimizer=optimizer, steps=40, precision=None, lr=0.01
    )
    before = objective.validate()["loss"]
    assert train(objective, settings, QUIET, tmp_path / "run").validation[-1]["loss"] < before / 2


@pytest.mark.parametrize("engine", [train, train_with_trainer])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits(tokens, tmp_path, optimizer, engine, capsys):
    whole, settings = tiny_objective(tokens, optimizer=optimizer, ema=0.8)
    expected = engine(whole, settings, QUIET, tmp_path / "whole")
    broken, _ = tiny_objective(tokens, optimizer=optimizer, ema=0.8)
    interrupt(broken, at=7)
    with pytest.raises(KeyboardInterrupt):
        engine(broken, settings, EVERY_STEP, tmp_path / "broken")
    resumed, _ = tiny_objective(tokens, optimizer=optimizer, ema=0.8)
    history = engine(resumed, settings, QUIET, tmp_path / "broken")
    assert "resuming" in capsys.readouterr().err
    assert torch.equal(weights(resumed), weights(whole))
    assert (history.train, history.validation) == (expected.train, expected.validation)


@pytest.mark.parametrize("engine", [train, train_with_trainer])
def test_a_run_resumes_with_more_accumulation(tokens, tmp_path, engine):
    options = {"optimizer": "adamw", "lr": 0.002}
    (whole, settings), (broken, _) = (tiny_objective(tokens, **options) for _ in range(2))
    engine(whole, settings, QUIET, tmp_path / "whole")
    interrupt(broken, at=7)
    with pytest.raises(KeyboardInterrupt):
        engine(broken, settings, EVERY_STEP, tmp_path / "run")
    resumed, settings = tiny_objective(tokens, accumulation=2, **options)
    engine(resumed, settings, QUIET, tmp_path / "run")
    torch.testing.assert_close(weights(resumed), weights(whole), atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", [train, train_with_trainer])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tokens, tmp_path, engine, capsys):
    whole, settings = tiny_objective(tokens)
    engine(whole, settings, QUIET, tmp_path / "whole")
    broken, _ = tiny_objective(tokens)
    interrupt(broken, at=7)
    with pytest.raises(KeyboardInterrupt):
        engine(broken, settings, EVERY_STEP, tmp_path / "run")
    newest = max((tmp_path / "run").rglob("*.safetensors"))
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)
    resumed, _ = tiny_objective(tokens)
    engine(resumed, settings, QUIET, tmp_path / "run")
    assert re.search("(?s)is damaged.*resuming (at|from)", capsys.readouterr().err)
    assert torch.equal(weights(resumed), weights(whole))


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_checkpoint(tokens, tmp_path):
    objective, settings = tiny_objective(tokens)
    steps = itertools.count()

    def poison(*_):
        if next(steps) == 4:
            objective.model.lm_head.weight.data[5] = torch.inf

    objective.register_forward_pre_hook(poison)
    with pytest.raises(KilnlineError, match=r"not finite at step 5. Lower train.lr"):
        train(objective, settings, EVERY_STEP, tmp_path / "run")
    stored = Stored(Checkpoints(tmp_path / "run").newest(), ALONE)
    assert stored.record["history"]["steps"] == 4
    assert all(tensor.isfinite().all() for tensor in stored.values())


@pytest.mark.parametrize("change", [{"accumulation": 4}, {"activation_checkpointing": True}])
@pytest.mark.parametrize("architecture", ["llama", "mamba", "gru"])
def test_saving_memory_changes_no_result(tokens, architecture, change):
    figures = []
    for changes in ({}, change):
        objective, settings = tiny_objective(
            tokens, tiny_model(architecture), optimizer="adamw", **changes
        )
        learner = Learner(objective, settings, ALONE)
        figures.append([learner.step(step) for step in range(4)])
    torch.testing.assert_close(*figures, rtol=1e-4, atol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.slow
def test_our_engine_matches_the_trainer_on_the_same_batches(tokens, tmp_path, architecture):
    losses = []
    for engine in (train, train_with_trainer):
        objective, settings = tiny_objective(
            tokens,
            tiny_model(architecture),
            optimizer="adamw",
            steps=20,
            accumulation=2,
            activation_checkpointing=True,
        )
        history = engine(objective, settings, QUIET, tmp_path / engine.__name__)
        losses.append([entry["loss"] for entry in history.validation])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


def test_the_average_is_what_is_validated_and_kept(tokens, tmp_path):
    plain, settings = tiny_objective(tokens, steps=3)
    learner, visited = Learner(plain, settings, ALONE), []
    for step in range(3):
        learner.step(step)
        visited.append(weights(plain))
    averaged, settings = tiny_objective(tokens, steps=3, ema=0.5)
    history = train(averaged, settings, QUIET, tmp_path / "run")
    torch.testing.assert_close(
        weights(averaged), (visited[0] + 2 * visited[1] + 4 * visited[2]) / 7
    )
    assert history.validation[-1]["loss"] == averaged.validate()["loss"]


def test_clipping_bounds_the_gradient(tokens):
    objective, settings = tiny_objective(tokens, optimizer="adamw", clip=0.01)
    learner = Learner(objective, settings, ALONE)
    assert learner.step(0)["gradient_norm"] > 0.1
    momenta = [state["exp_avg"].flatten() for state in learner.optimizers[0].state.values()]
    assert torch.cat(momenta).norm() / (1 - settings.beta1) == pytest.approx(0.01, rel=1e-3)


def test_the_balance_loss_prevents_collapse(tokens, tmp_path):
    lightest = {}
    for weight in (0.0, 0.05):
        model = tiny_model("moe", balance_weight=weight)
        with torch.no_grad():  # every token starts with a taste for the same two experts
            model.get_input_embeddings().weight[:, 0] = 1.0
            for layer in model.model.layers:
                layer.mlp.gate.weight[:2, 0] = 0.5
        objective, settings = tiny_objective(tokens, model, steps=80, optimizer="adamw", lr=0.01)
        last = train(objective, settings, QUIET, tmp_path / str(weight)).train[-1]
        lightest[weight] = min(
            load for name, load in last.items() if name.startswith("expert_load")
        )
    assert lightest[0.0] < 0.03
    assert lightest[0.05] > 0.12


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_weight_has_one_optimiser_and_vectors_are_not_decayed(tokens, architecture, optimizer):
    objective, settings = tiny_objective(tokens, tiny_model(architecture), optimizer=optimizer)
    groups = [group for one in build_optimizers(objective, settings) for group in one.param_groups]
    decays = [(id(weight), group["weight_decay"]) for group in groups for weight in group["params"]]
    expected = [(id(w), 0.01 if w.ndim > 1 else 0) for w in objective.model.parameters()]
    assert sorted(decays) == sorted(expected)


def test_lion_steps_by_the_sign_of_interpolated_momentum():
    weight = torch.nn.Parameter(torch.tensor([1.0, 1.0]))
    lion = Lion([weight], {"lr": 0.1, "betas": (0.5, 0.5), "weight_decay": 0.0})
    for gradient in ([4.0, 4.0], [-1.0, -3.0]):  # the momentum is 2 at the second step
        weight.grad = torch.tensor(gradient)
        lion.step()
    assert weight.tolist() == pytest.approx([0.8, 1.0])


@pytest.mark.parametrize("shape", [(16, 64), (64, 16)])
def test_orthogonalising_keeps_directions_and_evens_out_sizes(shape):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(3, *shape), full_matrices=False)
    sizes = torch.logspace(0, -1.3, 16) * torch.tensor([1e-6, 1, 1e4])[:, None]
    result = u.mT @ orthogonalise((u * sizes[:, None]) @ v) @ v.mT
    torch.testing.assert_close(result, torch.eye(16).expand(3, -1, -1), atol=0.15, rtol=0)
    assert not orthogonalise(torch.zeros(1, *shape)).any()
    for power in range(30):  # as the momentum of a dead layer fades
        assert orthogonalise(torch.randn(1, *shape) * 10.0**-power).norm() < 5


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("linear", [1, 0.75, 0.0125]),
        ("cosine", [1, 0.8536, 0.0004]),
        ("constant", [1, 1, 1]),
        ("wsd", [1, 1, 1 / 30]),
    ],
)
def test_schedules(schedule, shares):
    settings = TrainSettings(schedule=schedule, warmup=0.2)
    found = [lr_share(settings, step, 100) for step in (0, 20, 40, 99)]
    assert found == pytest.approx([1 / 21, *shares], abs=1e-4)


def test_length_in_epochs_or_tokens(tokens):
    objective, settings = tiny_objective(tokens, batch_size=1)
    assert total_steps(replace(settings, epochs=2), objective) == 2 * objective.train_file.rows
    assert total_steps(replace(settings, tokens=10 * BLOCK + 1), objective) == 11


def test_each_epoch_shows_every_row_once_in_a_new_order():
    order = [row for step in range(5) for row in shuffled_rows(0, step, range(4), 4, 10)]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]


@pytest.mark.slow
def test_without_a_compiler_training_is_not_compiled(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with inductor.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),)}):
        assert devices.compiled_or_eager(abs, torch.device("cpu")) is abs
    assert "training without it" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("is_banded", [False, True])
def test_compiled_runs_on_two_threads_repeat_their_bits_and_match_eager(tokens, request, is_banded):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    results = []
    for is_compiled in (False, True, True, True):
        model = perturbed_model("llama", layers=1)
        objective, settings = tiny_objective(
            tokens, model, optimizer="adamw", batch_size=256, compile=is_compiled
        )
        if is_banded:
            flags = objective.train_file.flags = objective.train_file.flags.copy()
            flags[::5] |= START
            assert "band" in objective.batch(0, range(2))
        learner = Learner(objective, settings, ALONE)
        results.append(([learner.step(step) for step in range(6)], weights(objective)))
    (eager_figures, _), (figures, first), *repeats = results
    torch.testing.assert_close(figures, eager_figures, rtol=1e-3, atol=0)
    assert all(torch.equal(first, other) for _, other in repeats)
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_slow_first_step_does_not_count_towards_the_time_left(monkeypatch, capsys):
    clock = SimpleNamespace(monotonic=iter([0, 60, 70]).__next__)
    monkeypatch.setattr(progress, "time", clock)
    with progress.Progress("train", 50, "step", shown=True) as shown:
        shown.advance(10)
        shown.advance(10)
    lines = capsys.readouterr().err.splitlines()
    assert lines == ["train: step 10/50", "train: step 20/50, 00:30 left"]
