"""`model.init: bigram`: what a model knows before its first step, and from which text."""

import json
import math

import numpy as np
import pytest
import torch

from kilnline.engine.checkpoints import Checkpoints, Folders
from kilnline.lm.bigrams import start_from_bigrams
from kilnline.lm.mixture import MixedObjective
from kilnline.lm.models import build_model
from kilnline.lm.objective import mean_loss
from kilnline.lm.settings import LmSettings, LmTrainSettings
from kilnline.lm.training import train_and_save
from kilnline.tokens.bpe import save_tokenizer
from kilnline.tokens.packed import TARGET, Source, Span, record_sources, write_token_files
from tests.tiny import (
    ARCHITECTURES,
    BLOCK,
    QUIET,
    tiny_model,
    tiny_objective,
    tiny_tokenizer,
    weights,
    write_tiny_tokens,
)

VOCABULARY = tiny_tokenizer().get_vocab_size()


def cycle(first, length=200 * BLOCK):
    """Ten tokens from `first` on, over and over, so that each has one successor."""
    return Span(first + np.arange(length) % 10, np.full(length, TARGET))


def write(folder, train, val):
    folder.mkdir(exist_ok=True)
    write_token_files(folder, {"train": train, "val": [val]}, BLOCK, VOCABULARY, 0)
    return folder


def fitted(tokens, model=None):
    objective, _ = tiny_objective(tokens, model)
    torch.manual_seed(0)
    start_from_bigrams(objective)
    return objective


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_new_model_predicts_from_the_token_before(tmp_path, architecture):
    objective = fitted(write(tmp_path, [cycle(10)], cycle(10)), tiny_model(architecture))
    # The tokens' frequencies alone would give log(10).
    assert mean_loss(objective.model, objective.val_file) < 0.7 * math.log(10)


def test_a_model_wider_than_its_vocabulary_is_fitted_too(tmp_path):
    objective = fitted(write(tmp_path, [cycle(10)], cycle(10)), tiny_model(hidden=320))
    assert mean_loss(objective.model, objective.val_file) < 0.7 * math.log(10)


def test_the_held_out_text_is_not_counted(tmp_path):
    first, second = (fitted(write(tmp_path / f"{at}", [cycle(10)], cycle(at))) for at in (10, 50))
    assert torch.equal(weights(first), weights(second))


def test_a_source_without_weight_is_not_counted(tmp_path):
    found = []
    for unused in (50, 70):
        tokens = write(tmp_path / f"{unused}", [cycle(10), cycle(10), cycle(unused)], cycle(10))
        record_sources(tokens, {"a": Source(0, 200, 6400), "b": Source(400, 199, 6368)})
        objective = MixedObjective(tiny_model(), tokens, LmTrainSettings(), {"a": 1, "b": 0})
        start_from_bigrams(objective)
        found.append(weights(objective))
    assert torch.equal(*found)


def test_the_signs_of_the_singular_vectors_do_not_matter(tmp_path, monkeypatch):
    tokens = write_tiny_tokens(tmp_path)
    expected = weights(fitted(tokens))
    factorise = torch.svd_lowrank

    def flipped(*arguments):
        left, strengths, right = factorise(*arguments)
        signs = 1 - 2 * (torch.arange(len(strengths)) % 2)
        return left * signs, strengths, right * signs

    monkeypatch.setattr(torch, "svd_lowrank", flipped)
    torch.testing.assert_close(weights(fitted(tokens)), expected)


@pytest.mark.parametrize("options", [{}, {"num_key_value_heads": 1}])
def test_the_first_heads_look_one_and_two_tokens_back(tmp_path, options):
    model = fitted(write_tiny_tokens(tmp_path), tiny_model(hidden=64, options=options)).model
    model.set_attn_implementation("eager")
    input_ids = torch.randint(VOCABULARY, (16, BLOCK))
    attention = model(input_ids, output_attentions=True).attentions[0]
    favourites = attention[:, :, -1].mean(0).argmax(-1)
    assert favourites.tolist() == [BLOCK - 2, BLOCK - 3]


@pytest.mark.parametrize(("is_tied", "recorded"), [(False, "bigram"), (True, "default")])
def test_the_run_records_whether_it_began_with_the_fit(tmp_path, is_tied, recorded):
    tokens = write(tmp_path / "tokens", [cycle(10)], cycle(10))
    save_tokenizer(tiny_tokenizer(), tokens)
    options = {"tie_word_embeddings": is_tied}
    shape = LmSettings(hidden=32, mlp=64, layers=1, heads=2, init="bigram", options=options)
    places = [tokens, tokens, tmp_path / "model", tmp_path / "reports"]
    folders = Folders(*places, lambda **_: Checkpoints(tmp_path / "checkpoints"))
    settings = LmTrainSettings(steps=1, lr=1e-9)
    train_and_save(build_model, shape, settings, QUIET, folders, branch="text")
    training = json.loads((tmp_path / "model/training.json").read_text())
    assert training["params"]["model"]["init"] == recorded
    assert (training["validation"][-1]["loss"] < math.log(10)) == (not is_tied)
