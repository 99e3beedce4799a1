import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from kilnline.core.errors import KilnlineError
from kilnline.engine.loop import train
from kilnline.engine.sharding import gathered
from kilnline.lm import loss
from kilnline.lm.architectures import architecture_of, llama
from kilnline.lm.decoding import Decoder, decoder_for
from kilnline.lm.forward import Pass, choose_pass
from kilnline.lm.llama_decoding import FoldedLlama, LlamaDecoder, can_fold
from kilnline.lm.models import hidden_matrices, load_model, save_model
from kilnline.lm.objective import mean_loss
from kilnline.tokens.bpe import save_tokenizer
from kilnline.tokens.packed import IGNORED, START, TARGET, Span, write_token_files
from tests.tiny import (
    ARCHITECTURES,
    QUIET,
    loss_of_each_document,
    perturbed_model,
    tiny_model,
    tiny_objective,
    tiny_tokenizer,
    write_tiny_tokens,
)

every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def hidden_states(model, *inputs):
    return architecture_of(model.config.to_dict()).hidden_states(model, *inputs, gathered)


@every_architecture
def test_packed_documents_get_the_logits_that_transformers_gives_each_alone(architecture):
    model = perturbed_model(architecture)
    documents = [torch.randint(3, 250, (1, length)) for length in (7, 1, 40, 12)]
    positions = torch.cat([torch.arange(one.shape[1]) for one in documents]).view(2, -1)
    positions[1, :18] = torch.arange(18)  # the third document is cut at the end of row 0
    documents[2:3] = documents[2].split([22, 18], dim=1)
    hidden, _ = hidden_states(model, torch.cat(documents, 1).view(2, -1), positions)
    alone = torch.cat([model(one).logits for one in documents], 1)
    found, expected = model.lm_head(hidden).flatten(0, 1), alone[0]
    if with_pointer := architecture_of(model.config.to_dict()).with_pointer:
        tokens = torch.cat(documents, 1).view(2, -1)
        labels = tokens.roll(2, 1).where(positions != 5, IGNORED)  # mostly there to be copied
        head_losses = loss.label_losses(found, labels)
        found = with_pointer(model, tokens, positions, hidden, labels, head_losses)
        expected = loss.label_losses(alone, labels)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_pointer_gives_probabilities_and_sees_neither_the_future_nor_beyond_its_window():
    model = perturbed_model("conv", options={"max_position_embeddings": 20})
    tokens = torch.arange(3, 63)[None]
    with torch.no_grad():
        model.lm_head.weight.zero_()  # every token that is not pointed at is equally likely
        logits = model(tokens).logits[0]
    torch.testing.assert_close(logits.logsumexp(-1), torch.zeros(60), atol=1e-5, rtol=0)
    for at in (0, 7, 59):
        favoured = torch.nonzero(logits[at] > logits[at, 0])[:, 0]
        assert favoured.tolist() == tokens[0, max(1, at - 19) : at + 1].tolist()


@every_architecture
def test_cached_decoding_of_padded_prompts_equals_a_full_pass(architecture):
    model = perturbed_model(architecture)
    tokens = torch.randint(3, 250, (3, 12))
    padding = [0, 4, 7]
    mask = torch.arange(9) >= torch.tensor(padding)[:, None]
    decoder = Decoder(model, tokens[:, :9] * mask, mask)
    decoder.advance(tokens[:, 9])
    decoder.keep(torch.tensor([2, 1]))
    decoder.advance(tokens[[2, 1], 10])
    for logits, row in zip(decoder.logits, (2, 1), strict=True):
        full = model(tokens[row : row + 1, padding[row] : 11]).logits[0, -1]
        torch.testing.assert_close(logits, full, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layers", [1, 3])
def test_the_folded_llama_decodes_as_transformers_does(layers):
    model, tokens = perturbed_model("llama", layers=layers), torch.randint(3, 250, (3, 12))
    mask = torch.arange(9) >= torch.tensor([0, 4, 8])[:, None]
    ours = LlamaDecoder(FoldedLlama(model), tokens[:, :9], mask, advances=3)
    assert can_fold(model) and not can_fold(tiny_model("moe"))
    theirs = Decoder(model, tokens[:, :9], mask)
    for move in (
        lambda decoder: None,
        lambda decoder: decoder.advance(tokens[:, 9]),
        lambda decoder: decoder.keep(torch.tensor([2, 1])),
        lambda decoder: decoder.advance(tokens[:2, 10]),
        lambda decoder: decoder.advance(tokens[:2, 11]),
    ):
        move(ours), move(theirs)
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize(
    ("scored", "logits_at_once"), [(0.2, 2**22), (0.2, 5000), (0.9, 5000), (0, 5000)]
)
def test_skipping_and_chunking_change_no_gradient(
    scored, logits_at_once, bfloat16, tmp_path, monkeypatch
):
    monkeypatch.setattr(loss, "_LOGITS_AT_ONCE", logits_at_once)
    rng, model = np.random.default_rng(0), perturbed_model("llama")
    flags = (rng.random(400) < scored) * TARGET + (rng.random(400) < 0.1) * START
    runs = [Span(rng.integers(3, 250, 400), flags)]
    write_token_files(tmp_path, {"train": runs, "val": runs}, 32, 290, 0)
    objective, _ = tiny_objective(tmp_path, model)
    batch = objective.batch(0, range(6))
    with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
        total = objective(batch).total
    logits = model.lm_head(hidden_states(model, batch["input_ids"], batch["positions"])[0])
    expected = torch.nn.functional.cross_entropy(
        logits.mT, batch["labels"], ignore_index=IGNORED, reduction="sum"
    )
    tolerance, weights = 0.05 if bfloat16 else 1e-4, list(model.parameters())
    torch.testing.assert_close(total, expected, rtol=tolerance / 10, atol=0)
    gradients = [torch.autograd.grad(one / 2, weights) for one in (total, expected)]
    for ours, plain in zip(*gradients, strict=True):
        assert (ours - plain).norm() <= tolerance * plain.norm()


RELOAD = """
import json, sys, torch
sys.modules["kilnline"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
results = []
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    prompt = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("the <eos>", return_tensors="pt")
    texts = [model.generate(**prompt, max_new_tokens=8, use_cache=cached)[0].tolist() for cached in (True, False)]
    results.append([prompt.input_ids.tolist(), model(**prompt).logits.tolist(), texts])
print(json.dumps(results))
"""  # noqa: E501


@pytest.mark.slow
def test_saved_models_reload_through_transformers_in_a_fresh_process(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    models = {name: perturbed_model(name) for name in ARCHITECTURES}
    for name, model in models.items():
        save_model(model, tmp_path / name)
        save_tokenizer(tiny_tokenizer(), tmp_path / name)
    command = [sys.executable, "-c", RELOAD, *models]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    for name, (ids, logits, texts) in zip(models, json.loads(output.stdout), strict=True):
        assert ids == [tiny_tokenizer().encode("the <eos>").ids]
        assert ids[0][0] == 1 and 2 not in ids[0], "a prompt starts with <bos> and has no <eos>"
        expected = models[name](torch.tensor(ids)).logits
        torch.testing.assert_close(torch.tensor(logits), expected)
        torch.testing.assert_close(load_model(tmp_path / name)(torch.tensor(ids)).logits, expected)
        assert texts[0] == texts[1]


@every_architecture
def test_orthogonal_initialisation(architecture):
    matrices = hidden_matrices(tiny_model(architecture, init="orthogonal"))
    assert matrices
    for matrix in matrices.values():
        singular = torch.linalg.svdvals(matrix.detach())
        torch.testing.assert_close(singular, torch.ones_like(singular), atol=1e-4, rtol=0)


def test_truncated_weights_are_refused(tmp_path):
    save_model(tiny_model(), tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(KilnlineError, match="cannot load the model"):
        load_model(tmp_path)


OPTIONS = [
    ("llama", {"hidden_act": "relu2", "num_key_value_heads": 1, "rope_theta": 500}, Pass.FUSED),
    ("llama", {"tie_word_embeddings": True, "mlp_bias": True, "head_dim": 8}, Pass.FUSED),
    ("llama", {"attention_dropout": 0.1}, Pass.PACKED),
    ("llama", {"attention_bias": True}, Pass.PACKED),
    ("moe", {"hidden_act": "gelu", "num_key_value_heads": 1, "mlp_only_layers": [0]}, Pass.FUSED),
    ("moe", {"use_sliding_window": True, "sliding_window": 20}, Pass.PACKED),
    ("mamba", {"hidden_act": "relu", "tie_word_embeddings": True}, Pass.FUSED),
    ("mamba", {"n_groups": 2}, Pass.APART),
    ("gru", {"hidden_act": "relu", "tie_word_embeddings": True}, Pass.FUSED),
    ("gru", {"dropout": 0.1}, Pass.APART),
    ("conv", {"pair_buckets": 97, "pointer_size": 8, "tie_word_embeddings": True}, Pass.FUSED),
    ("conv", {"dropout": 0.1}, Pass.PACKED),
]


@pytest.mark.parametrize(("architecture", "options", "kind"), OPTIONS)
def test_with_any_option_what_is_scored_is_what_is_exported(architecture, options, kind, tmp_path):
    model = tiny_model(architecture, options=options)
    objective, settings = tiny_objective(write_tiny_tokens(tmp_path), model, steps=15)
    assert objective.forward_pass is kind
    history = train(objective, settings, QUIET, tmp_path / "run")
    assert ("balance" in history.train[0]) == (architecture == "moe")
    save_model(model, tmp_path / "model")
    exported = load_model(tmp_path / "model")
    config = exported.config.to_dict()
    assert options.items() <= (config | config.get("rope_parameters", {})).items()
    is_tied = exported.lm_head.weight is exported.get_input_embeddings().weight
    assert is_tied == ("tie_word_embeddings" in options)
    expected = loss_of_each_document(exported, objective.val_file)
    assert history.validation[-1]["loss"] == pytest.approx(expected, rel=1e-5)
    assert mean_loss(exported, objective.val_file) == pytest.approx(expected, rel=1e-5)


@every_architecture
def test_the_defaults_take_the_fused_pass_and_a_cache(architecture):
    model = tiny_model(architecture, hidden=128, mlp=384, layers=3, heads=4)
    assert choose_pass(model, 256, training=True) is Pass.FUSED
    assert decoder_for(perturbed_model(architecture)).func is Decoder


def test_a_fused_pass_that_is_wrong_is_not_used_although_blocks_start_at_zero(monkeypatch):
    monkeypatch.setattr(llama, "_fed_forward", lambda _, x: x)
    assert choose_pass(tiny_model(), 32, training=True) is Pass.PACKED


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"hiden_act": "relu"}, "options.hiden_act: unknown key. Did you mean hidden_act"),
        ({"hidden_act": "relu3"}, "options.hidden_act: found 'relu3'. Set it to one of"),
        ({"vocab_size": 9}, "options.vocab_size: unknown key"),
        ({"rope_parameters": {"rope_teta": 9}}, "Did you mean rope_theta"),
        ({"num_key_value_heads": 3}, "3 does not divide the 2 attention heads"),
        ({"attention_dropout": "some"}, "transformers refuses them .*attention_dropout"),
        ({"attention_dropout": 2.0}, "options.attention_dropout: found 2.0"),
        ({"hidden_size": "wide"}, "options.hidden_size: found 'wide'"),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, said):
    with pytest.raises(KilnlineError, match=said):
        tiny_model(options=options)


@pytest.mark.parametrize("longest", [1, 2, 5, 8, 9])
@pytest.mark.parametrize("scores_few", [False, True])
def test_the_forms_for_a_compiler_give_the_same_loss_and_gradients(
    tmp_path, monkeypatch, longest, scores_few
):
    objective, _ = tiny_objective(write_tiny_tokens(tmp_path), perturbed_model("llama"))
    objective.scores_few, batch = scores_few, objective.batch(0, range(3))
    lengths = torch.tensor([longest, *torch.randint(1, longest + 1, (200,))])
    positions = torch.cat([torch.arange(length) for length in lengths])[: batch["labels"].numel()]
    positions = positions.view_as(batch["labels"]).minimum(torch.arange(batch["labels"].shape[1]))
    batch |= {"positions": positions} | llama.ARCHITECTURE.prepare(positions)
    batch["labels"][:, ::3] = IGNORED
    assert ("band" in batch) == (longest <= 8)

    def outcome():
        total = objective(batch).total
        return total, torch.autograd.grad(total, [*objective.model.parameters()])

    expected = outcome()
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    if "band" in batch:
        monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    torch.testing.assert_close(outcome(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["conv", "gru"])
def test_our_own_classes_take_labels_and_return_hidden_states(architecture):
    model = perturbed_model(architecture)
    tokens = torch.tensor([[5, 6, 7, 5, 6, 9]])
    labels = torch.tensor([[-100, -100, 7, 5, 6, 9]])
    plain = model(tokens)
    assert plain.loss is None and plain.hidden_states is None
    output = model(tokens, labels=labels, output_hidden_states=True)
    losses = -plain.logits[0, 1:-1].log_softmax(-1).gather(1, tokens[0, 2:, None])
    torch.testing.assert_close(output.loss, losses.mean())
    # With gradient accumulation, the Trainer gives the count of the whole step.
    shared = model(tokens, labels=labels, num_items_in_batch=8).loss
    torch.testing.assert_close(shared, losses.sum() / 8)
    assert len(output.hidden_states) == len(model.layers) + 1
    final_states = []
    model.norm.register_forward_hook(lambda _, __, result: final_states.append(result))
    model(tokens)
    torch.testing.assert_close(output.hidden_states[-1], final_states[0])


def test_gru_takes_embeddings_and_conv_refuses_them():
    tokens = torch.tensor([[5, 6, 7]])
    model = perturbed_model("gru")
    embeddings = model.get_input_embeddings()(tokens)
    assert torch.equal(model(inputs_embeds=embeddings).logits, model(tokens).logits)
    with pytest.raises(ValueError, match="exactly one"):
        model(tokens, inputs_embeds=embeddings)
    for inputs in ({}, {"input_ids": tokens}):
        with pytest.raises(ValueError, match="cannot take inputs_embeds"):
            perturbed_model("conv")(inputs_embeds=embeddings, **inputs)
