"""Checkpoints, running out of memory, float16, extending a run, and the curves that it shows."""

import csv
import itertools
import re
import shutil
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kilnline.core.errors import KilnlineError
from kilnline.engine import loop, memory, snapshots
from kilnline.engine.checkpoints import Checkpoints, step_of
from kilnline.engine.curves import Curves, _silence_writer_threads
from kilnline.engine.history import History
from kilnline.engine.learner import Learner
from kilnline.engine.loop import train
from kilnline.engine.schedules import lr_share
from kilnline.engine.settings import TrainSettings
from kilnline.lm.hf_engine import train_with_trainer
from tests.project import Project
from tests.tiny import (
    ALONE,
    EVERY_STEP,
    QUIET,
    interrupt,
    tiny_model,
    tiny_objective,
    weights,
    write_corpus,
    write_tiny_tokens,
)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tiny_tokens(tmp_path_factory.mktemp("tokens"))


def trained(tokens, place, runtime=QUIET, engine=train, stop=None, **changes):
    objective, settings = tiny_objective(tokens, tiny_model(layers=1), **changes)
    if stop is None:
        return objective, engine(objective, settings, runtime, place)
    interrupt(objective, stop)
    with pytest.raises(KeyboardInterrupt):
        engine(objective, settings, runtime, place)


def test_a_checkpoint_between_log_entries_resumes_to_the_same_history(
    tokens, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(loop, "_LOG_ENTRIES", 2)
    whole, expected = trained(tokens, tmp_path / "whole")
    trained(tokens, tmp_path / "run", EVERY_STEP, stop=9)
    resumed, history = trained(tokens, tmp_path / "run")
    assert "resuming at step 9" in capsys.readouterr().err
    assert [entry["step"] for entry in history.train] == [6, 12]
    assert history.train == expected.train and torch.equal(weights(resumed), weights(whole))


def test_training_goes_on_while_a_checkpoint_is_written(tokens, tmp_path, monkeypatch):
    objective, settings = tiny_objective(tokens, validations=1)
    serialised, steps, released = snapshots._serialised, itertools.count(1), threading.Event()
    written = []

    def slowly(tensors):
        assert released.wait(60)
        written.append({name: (one.data_ptr(), one.clone()) for name, one in tensors.items()})
        return serialised(tensors)

    def count(*_):
        if (step := next(steps)) == 2:
            written.append(objective.model.lm_head.weight.detach().clone())
        elif step == 10:
            released.set()

    monkeypatch.setattr(snapshots, "_serialised", slowly)
    objective.register_forward_pre_hook(count)
    train(objective, settings, replace(QUIET, checkpoint_seconds=1e-9), tmp_path / "run")
    after_one_step, first, last = (
        written[0],
        *(written[at]["weight/lm_head.weight"] for at in (1, -1)),
    )
    assert torch.equal(first[1], after_one_step) and not torch.equal(first[1], last[1])
    assert first[0] == last[0], "the one snapshot is used again"


def test_a_checkpoint_is_a_safetensors_file_of_any_tensors(tmp_path):
    tensors = {name: torch.rand(3, 5).to(kind).T for name, kind in snapshots._TYPES.items()}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.empty(0, 2)}
    writer = snapshots.Writer(checkpoints := Checkpoints(tmp_path), ALONE)
    writer.save(3, tensors, {}, ())
    writer.wait()
    loaded = safetensors.torch.load_file(checkpoints.newest())
    del loaded["record.json"]
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


def test_a_failed_write_stops_the_run(tokens, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(snapshots, "_serialised", full)
    with pytest.raises(OSError, match="No space"):
        trained(tokens, tmp_path / "run")
    assert not list((tmp_path / "run").iterdir())


def test_running_out_of_memory_halves_the_micro_batches_and_goes_on(tokens, tmp_path, capsys):
    options = {"optimizer": "adamw", "lr": 0.002, "batch_size": 8}
    whole, _ = trained(tokens, tmp_path / "whole", **options)
    objective, settings = tiny_objective(tokens, tiny_model(layers=1), **options)
    calls, most_rows = itertools.count(), 2

    def overflow(_, inputs, loss):  # in the backward pass, from the third step on
        if next(calls) >= 2 and len(inputs[0]["labels"]) > most_rows:
            hooks.append(
                embedding.register_hook(lambda _: hooks.pop().remove() or torch.empty(2**60))
            )

    hooks, embedding = [], objective.model.get_input_embeddings().weight
    objective.register_forward_hook(overflow)
    train(objective, settings, QUIET, tmp_path / "run")
    assert "going on with each step in 4 micro-batches" in capsys.readouterr().err
    torch.testing.assert_close(weights(objective), weights(whole), atol=1e-4, rtol=0)
    most_rows = 0
    with pytest.raises(KilnlineError, match="even with one row"):
        train(objective, settings, QUIET, tmp_path / "hopeless")


@pytest.mark.parametrize("engine", [train, train_with_trainer])
def test_micro_batches_are_chosen_to_fit_the_memory_given(tokens, tmp_path, engine):
    objective, settings = tiny_objective(tokens, batch_size=600, steps=1)
    seen, model = [], objective.model.get_input_embeddings()
    model.register_forward_hook(lambda *call: seen.append(len(call[2]) * torch.is_grad_enabled()))
    engine(objective, settings, replace(QUIET, memory_gigabytes=0.6), tmp_path / "run")
    assert sum(seen) == 600 and len({*seen} - {0}) == 1 and 20 < max(seen) < 200


def test_scoring_halves_its_batches():
    def work(batch):
        return torch.empty(2**60) if len(batch) > 2 else list(batch)

    assert list(memory.in_batches(work, range(5), 8)) == [[0, 1], [2, 3], [4]]
    with pytest.raises(KilnlineError, match="while scoring"):
        list(memory.in_batches(lambda _: torch.empty(2**60), range(5), 8))


def test_float16_scales_its_loss_past_overflows_and_resumes(tokens, tmp_path):
    options = {"precision": "float16", "steps": 16, "batch_size": 2}
    whole, history = trained(tokens, tmp_path / "whole", **options)
    _, exact = trained(tokens, tmp_path / "exact", **options | {"precision": "float32"})
    overflows = [entry["overflow"] for entry in history.train]
    assert history.precision == "float16" and not overflows[-1]
    assert history.validation[-1] == pytest.approx(exact.validation[-1], rel=0.05)
    trained(tokens, tmp_path / "run", EVERY_STEP, stop=7, **options)
    assert torch.equal(weights(trained(tokens, tmp_path / "run", **options)[0]), weights(whole))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_an_overflow_halves_the_scale_and_spoils_no_weight(tokens, optimizer):
    objective, settings = tiny_objective(
        tokens, precision="float16", optimizer=optimizer, batch_size=1
    )
    learner, other = (Learner(objective, settings, ALONE) for _ in range(2))
    learner._scale.state[0] = 2.0**17
    figures = learner.step(0)
    assert (figures["overflow"], figures["gradient_norm"]) == (1, 0)
    assert weights(objective).isfinite().all()
    other.restore(*learner.state())
    assert other._scale.value == 2**16
    learner._scale.state[:] = torch.tensor([1.0, 499])
    assert not learner.step(1)["overflow"] and learner._scale.value == 2


def test_gradients_that_no_scale_helps_stop_the_run(tokens, tmp_path):
    objective, settings = tiny_objective(
        tokens, tiny_model(layers=1), precision="float16", steps=40, batch_size=1
    )
    objective.model.lm_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(KilnlineError, match="not finite at step 31"):
        train(objective, settings, QUIET, tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "shared"),
    [
        ({"schedule": "wsd", "wsd_warmup": 3}, 14),
        ({"schedule": "constant", "wsd_warmup": 3, "ema": 0.8}, 20),
        ({"schedule": "wsd", "warmup": 0.0, "decay": 0.25}, 15),
        ({"schedule": "wsd", "warmup": 0.2}, None),
        ({"schedule": "linear"}, None),
    ],
)
def test_a_longer_run_goes_on_from_the_last_checkpoint_that_both_share(
    tokens, tmp_path, capsys, changes, shared
):
    afresh, _ = trained(tokens, tmp_path / "afresh", steps=30, **changes)
    trained(tokens, tmp_path / "short", steps=20, **changes)
    capsys.readouterr()
    place = Checkpoints(tmp_path / "long", relatives=(tmp_path / "short",))
    extended, history = trained(tokens, place, steps=30, **changes)
    said = capsys.readouterr().err
    assert (f"resuming at step {shared}," if shared else "To extend runs, set") in said
    assert torch.equal(weights(extended), weights(afresh)) and history.steps == 30


def test_a_missing_checkpoint_is_not_blamed_on_settings_that_are_right(tokens, tmp_path, capsys):
    steady = {"schedule": "wsd", "wsd_warmup": 3}
    trained(tokens, tmp_path / "short", steps=10, **steady)
    Checkpoints(tmp_path / "short").at(7).unlink()
    place = Checkpoints(tmp_path / "long", relatives=(tmp_path / "short",))
    trained(tokens, place, **steady)
    said = capsys.readouterr().err
    assert "is missing" in said and "To extend runs" not in said


@pytest.mark.parametrize("engine", [train, train_with_trainer])
def test_finished_training_outlives_a_failed_save_and_names_the_versions_that_trained(
    tokens, tmp_path, engine, monkeypatch, capsys
):
    def upgrade(version):
        monkeypatch.setattr(f"{engine.__module__}.versions", lambda: {"torch": version})

    upgrade("1")
    trained(tokens, tmp_path / "run", EVERY_STEP, engine, stop=7, ema=0.5)
    upgrade("2")
    first, history = trained(tokens, tmp_path / "run", QUIET, engine, ema=0.5)
    upgrade("3")
    capsys.readouterr()
    again, same = trained(tokens, tmp_path / "run", QUIET, engine, ema=0.5)
    assert re.search(r"resuming (at step |from checkpoint-)12\n", capsys.readouterr().err)
    assert torch.equal(weights(again), weights(first)) and same.train == history.train
    assert same.versions == history.versions == {"torch": ["1", "2"]}


def test_a_warm_up_in_steps_is_for_steady_schedules_and_yields_to_a_share():
    settings = TrainSettings(schedule="wsd", wsd_warmup=20)
    others = (settings, replace(settings, warmup=0.1), replace(settings, schedule="linear"))
    assert [one.warmup_length(1000) for one in others] == [20, 100, 30]
    assert lr_share(settings, 9, 10) == pytest.approx(1 / 3)  # a short run still decays


def test_the_best_weights_are_kept_without_training_again(tokens, tmp_path, capsys):
    def run(keep):
        objective, settings = tiny_objective(tokens, keep=keep, validations=4, ema=0.5)
        scores = iter([3, 1, 2, 4])
        objective.validate = lambda: seen.append(weights(objective)) or {"loss": next(scores)}
        return objective, train(objective, settings, QUIET, tmp_path / "run")

    seen = []
    last, history = run("last")
    assert history.kept_step == 12 and torch.equal(weights(last), seen[3])
    best, history = run("best")
    assert history.kept_step == 6 and torch.equal(weights(best), seen[1]) and len(seen) == 4
    next(one for one in Checkpoints(tmp_path / "run").files() if step_of(one) == 6).unlink()
    assert torch.equal(weights(run("best")[0]), seen[1]) and len(seen) == 8
    assert "best weights are not among" in capsys.readouterr().err
    assert Checkpoints(Checkpoints(tmp_path / "run").replaced).at(12), "another run may own it"


@pytest.mark.parametrize("engine", [train, train_with_trainer])
def test_curves_are_written_as_training_goes_and_survive_a_resume(tokens, tmp_path, engine, capsys):
    def curves():
        events = EventAccumulator(str(tmp_path / "events")).Reload()
        shown = {
            part: [(one.step, pytest.approx(one.value)) for one in events.Scalars(f"{part}/loss")]
            for part in ("train", "validation")
        }
        with (tmp_path / "validation.csv").open() as file:
            rows = [(int(row["step"]), float(row["loss"])) for row in csv.DictReader(file)]
        assert rows == shown["validation"]
        return shown

    place = Checkpoints(tmp_path / "run", events=tmp_path / "events", reports=tmp_path)
    trained(tokens, place, EVERY_STEP, engine, stop=9)
    assert [step for step, _ in curves()["validation"]] == [6] and len(curves()["train"]) >= 8
    assert "train: step 6, validation loss " in capsys.readouterr().err
    _, history = trained(tokens, place, QUIET, engine)
    for part, shown in curves().items():
        assert [(one["step"], one["loss"]) for one in getattr(history, part)] == shown

    with (tmp_path / "loss.csv").open() as file:
        rows = list(csv.DictReader(file))
    events = EventAccumulator(str(tmp_path / "events")).Reload()
    for name in ("learning_rate", "gradient_norm"):
        shown = [pytest.approx(event.value) for event in events.Scalars(f"train/{name}")]
        assert [float(row[name]) for row in rows] == shown and len(set(map(str, shown))) == 12
    rates = [float(row["learning_rate"]) for row in rows]
    assert rates == pytest.approx([0.012 * (12 - step) / 12 for step in range(12)])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_stops_the_curves_without_a_traceback(tmp_path, monkeypatch):
    printed = []
    monkeypatch.setattr(threading, "excepthook", printed.append)
    _silence_writer_threads.cache_clear()
    history = History()
    curves = Curves(history, tmp_path, None)
    (events,) = tmp_path.iterdir()
    events.unlink()
    events.symlink_to("/dev/full")
    history.train.append({"step": 1, "loss": 2.0})
    with pytest.raises(OSError, match="No space"), closing(curves):
        curves.update()
    for thread in threading.enumerate():
        if type(thread).__module__.startswith("tensorboard."):
            thread.join(60)
    assert not printed


def test_curves_that_are_cleared_during_a_run_come_back_whole(tmp_path):
    history = History(train=[{"step": 1, "loss": 2.0}])
    with closing(Curves(history, tmp_path / "events", None)) as curves:
        shutil.rmtree(tmp_path / "events")
        history.train.append({"step": 2, "loss": 1.0})
        curves.update()
        events = EventAccumulator(str(tmp_path / "events")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == [2, 1]


@pytest.mark.slow
def test_a_project_extends_its_run_and_says_what_it_does(tmp_path, capsys):
    write_corpus(tmp_path / "corpus.txt")
    project = Project(
        tmp_path,
        *("branches=[text]", "text.source=corpus.txt", "text.tokenize.block_size=32"),
        "text.model={hidden: 32, mlp: 64, layers: 1, heads: 2}",
        "text.train={steps: 40, batch_size: 16, schedule: wsd, precision: float32}",
    )
    project.run_here("text", "ingest", "tokenizer", "tokenize", "train")
    said = capsys.readouterr().err
    assert "train: cpu, float32; 16 rows a step" in said and "of the measured peak" in said
    assert "epochs over only" not in said
    project.set("text.train.steps=90")
    project.run_here("text", "train")
    said = capsys.readouterr().err
    assert "resuming at step 28, the last checkpoint" in said and "epochs over only" in said
    speed = project.json("reports/text/speed.json")
    assert (speed["device"], speed["precision"]) == ("cpu", "float32") and speed["share_of_peak"]
    project.set("text.train.keep=best")
    project.run_here("text", "train")
    assert len(list(tmp_path.glob(".kilnline/tensorboard/text/workspace-train-*/events.*"))) == 2
    project.set("text.train.lr=0.001", "text.train.steps=100")
    capsys.readouterr()
    project.run_here("text", "train")
    assert "resuming" not in capsys.readouterr().err
