"""The benchmarks' searches and plumbing. Their timings are not tested."""

import math

import pytest
import torch

from benchmarks import other_types
from benchmarks.ablations import BASE, VARIANTS
from kilnline.bench import text_race, time_to_loss
from kilnline.bench.inputs import Inputs
from kilnline.bench.rows import as_table, rate_row
from kilnline.bench.time_to_loss import Outcome, best_rate, soonest
from kilnline.branches.physics.simulation.recipes import RECIPES
from kilnline.branches.physics.sources.files import read_file, scene_files
from kilnline.lm.objective import mean_loss
from kilnline.lm.settings import LmSettings
from kilnline.project.params import load_params
from kilnline.tokens.packed import TokenFile
from tests.project import ROOT
from tests.tiny import perturbed_model, write_tiny_tokens


@pytest.mark.parametrize("best", [2.5e-4, 2e-3, 1.6e-2])
def test_the_peers_learning_rate_is_found_on_either_side(best):
    assert best_rate(lambda lr: abs(math.log(lr / best)) if lr <= best else math.nan) == best


@pytest.mark.parametrize("first_guess", [1, 90, 5000])
def test_the_shortest_sufficient_run_is_found(first_guess):
    def run(steps):
        return Outcome(1 / steps, steps, steps)

    assert 100 <= soonest(run, [run(first_guess)], 1 / 100, 1e9).work <= 118


def test_a_goal_out_of_reach_ends_the_search():
    assert (
        soonest(lambda steps: Outcome(1, steps, steps), [Outcome(1, 1, 1)], 0.5, 100).seconds > 100
    )


def test_both_sides_are_scored_on_the_same_labels(tmp_path):
    task = time_to_loss.Problem("", write_tiny_tokens(tmp_path), LmSettings(), 4, apart=True)
    model = perturbed_model("llama")
    model.config.use_cache = False
    ours = mean_loss(model, TokenFile(tmp_path, "val"))
    assert time_to_loss._peer_loss(model, task) == pytest.approx(ours, rel=1e-5)


def test_the_peers_search_repeats_a_move_while_it_helps():
    def loss_of(recipe):
        return abs(math.log2(recipe.lr / 0.002)) + abs(recipe.size - 3) + recipe.compiles

    found = text_race.descend(loss_of, text_race.Recipe(), text_race._IN_FULL)
    assert found == text_race.Recipe(size=3, lr=0.002)


def test_the_peer_is_compiled_if_that_pays_only_for_a_larger_model():
    def loss_of(recipe):
        return abs(recipe.size - 3) + recipe.compiles * (0.1 if recipe.size < 3 else -0.1)

    found = text_race.descend(loss_of, text_race.Recipe(), text_race._IN_FULL)
    assert found == text_race.Recipe(size=3, compiles=True)


@pytest.mark.parametrize("is_native", [True, False])
def test_the_peers_muon_takes_the_hidden_matrices_and_follows_the_schedule(is_native, monkeypatch):
    monkeypatch.setattr(text_race, "has_native_bfloat16", lambda device: is_native)
    model = perturbed_model("llama")
    optimizer = text_race._MuonAndAdamW(model, 0.01, momentum=0.9)
    model(torch.tensor([[3, 4, 5]])).logits.square().sum().backward()
    for lr in (0.0, 0.01):
        before = [weight.clone() for weight in model.parameters()]
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        assert set(map(torch.equal, before, model.parameters())) == {lr == 0}
    assert len(optimizer._muon.state) == 7 * model.config.num_hidden_layers
    assert isinstance(optimizer._muon, torch.optim.Muon) == is_native


def test_a_peers_settings_are_searched_for_once_for_each_budget(tmp_path):
    rates = iter([1, 2, 3])

    def chosen(name, seconds):
        inputs = Inputs(tmp_path, torch.device("cpu"), seconds)
        return inputs.peer_choice(name, lambda: {"lr": next(rates)})["lr"]

    assert [chosen("a", 5), chosen("a", 6), chosen("b", 5), chosen("a", 5)] == [1, 2, 3, 1]


def test_inputs_are_made_once(tmp_path):
    inputs, calls = Inputs(tmp_path, torch.device("cpu")), []
    assert inputs.made("a", calls.append) == inputs.made("a", calls.append) == tmp_path / "a"
    assert len(calls) == 1


def test_a_row_reports_the_medians_their_spreads_and_their_ratio():
    table = as_table([rate_row("a", "/s", [9, 10, 50], [4, 5, 6], "a note")], "")
    assert table.rows == [["a", "/s", 10, "410%", 5, "40%", 2, "a note"]]


def test_every_ablation_is_valid_params_and_differs_from_the_others():
    found = [
        load_params(ROOT, [*BASE, *own]).branches["physics"].settings for own in VARIANTS.values()
    ]
    assert len(set(map(repr, found))) == len(VARIANTS)


def test_the_other_types_are_outside_the_30_and_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(other_types, "_PER_TYPE", 1)
    other_types.main([str(tmp_path)])
    scenes = [raw.parse() for path in scene_files(tmp_path) for raw in read_file(path, "")]
    assert len({scene.type for scene in scenes} - set(RECIPES)) == len(other_types.TYPES)
