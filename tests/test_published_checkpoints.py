"""Checkpoints as they are published: nested configs, odd flags, spare tokens and adapters."""

import json
import shlex

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kilnline.branches.text.models import open_model
from kilnline.core.errors import KilnlineError
from kilnline.lm.models import load_model, save_model
from kilnline.lm.pretrained import context_length, starting_model, with_lora
from kilnline.project.link import check_project
from kilnline.tokens.chat import turn_tokens
from kilnline.tokens.pretrained import open_tokenizer
from tests.corpora import json_lines, write_files
from tests.project import Project
from tests.tuning import CHATML, CHATS, END, TINY, foreign_tokenizer, named_run, write_foreign


def opened(folder):
    return open_model(str(folder), "cpu", trust_remote_code=False)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    chats = json_lines({"messages": chat} for chat in CHATS)
    root = write_files(tmp_path_factory.mktemp("published"), {"chats.jsonl": chats})
    return Project(root, *TINY, "text.source=chats.jsonl", "text.train.steps=3").root


def write_nested(folder):
    tokenizer = foreign_tokenizer(CHATML, eos_token=END)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    shape["num_attention_heads"] = 2
    text = {"vocab_size": 300, "num_key_value_heads": 1, "head_dim": 8}
    config = transformers.Gemma3Config(
        text_config=shape | text | {"max_position_embeddings": 96},
        vision_config=shape | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=299,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "engine"), [(0, []), (2, ["text.train={engine: hf, save_every: 2}"])]
)
def test_a_nested_config_trains_and_keeps_its_image_encoder(root, rank, engine):
    start = write_nested(root / f"gemma{rank}")
    run = named_run(
        root, f"n{rank}", f"text.model={{checkpoint: gemma{rank}, lora_rank: {rank}}}", *engine
    )
    assert context_length(opened(run.export)[0]) == 96
    before = load_file(start / "model.safetensors")
    after = load_file(run.export / "model.safetensors")
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name for name in changed)


@pytest.mark.parametrize(
    "flags", [{"temperature": 0.6, "top_k": 20}, {"length_penalty": 2.0}, {"pad_token_id": -1}]
)
def test_generation_flags_are_saved_as_they_were_published(tmp_path, flags):
    file = write_foreign(tmp_path / "start") / "generation_config.json"
    file.write_text(json.dumps({"eos_token_id": 290} | flags))
    save_model(load_model(tmp_path / "start"), tmp_path / "saved")
    saved = load_model(tmp_path / "saved").generation_config
    assert {name: getattr(saved, name) for name in flags} == flags and not saved.do_sample


def test_a_config_that_transformers_would_not_save_is_mended_before_training(tmp_path):
    file = write_foreign(tmp_path / "start", "llama") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"output_attentions": True}))
    model = starting_model(file.parent, open_tokenizer(file.parent, ""), 16, "text")
    save_model(model, tmp_path / "saved")
    assert not load_model(tmp_path / "saved").config.output_attentions


def test_added_tokens_beyond_the_table_get_rows(tmp_path):
    model, tokenizer = opened(write_foreign(tmp_path, "llama", vocab_size=291))
    rows = model.get_input_embeddings().weight
    assert len(rows) == tokenizer.get_vocab_size() == model.config.vocab_size == 293
    torch.testing.assert_close(rows[292], rows[:291].mean(0))


@pytest.mark.parametrize("is_tied", [True, False])
def test_lora_tells_the_end_of_a_turn_from_its_spare_twins(tmp_path, is_tied):
    model, tokenizer = opened(write_foreign(tmp_path, "llama", CHATML, tie_word_embeddings=is_tied))
    end = tokenizer.token_to_id("<|im_end|>")
    model.lm_head.weight.data[291:] = 0
    before = model.lm_head.weight.detach().clone()
    adapted = with_lora(model, 2, 0, "", turn_tokens(tokenizer))
    optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], lr=0.05)
    tokens = torch.tensor([[5, 6, end]])
    for _ in range(10):
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
    merged = adapted.merge_and_unload()
    assert merged(input_ids=tokens).logits[0, 1].softmax(-1)[end] > 0.1, "twins share 1 in 29"
    changed = (merged.lm_head.weight != before).any(dim=1).nonzero().flatten().tolist()
    assert changed == [291, end]


def test_an_adapter_is_refused_with_a_command_that_merges_it(root, monkeypatch):
    import peft

    monkeypatch.chdir(root)
    base = transformers.AutoModelForCausalLM.from_pretrained(write_foreign(root / "base", "llama"))
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(root / "Ann's LoRA")
    with pytest.raises(KilnlineError, match="is a peft adapter"):
        check_project(root, ["text.model.checkpoint=Ann's LoRA"])
    with pytest.raises(KilnlineError, match="is a peft adapter") as refusal:
        opened("Ann's LoRA")
    exec(shlex.split(str(refusal.value).splitlines()[-1])[2], {})
    merged, start = (opened(name)[0].model.layers[0] for name in ("Ann's LoRA-merged", "base"))
    assert not torch.equal(merged.self_attn.q_proj.weight, start.self_attn.q_proj.weight)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantised"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}, "whose class"),
        ({"hidden_size": "wide"}, "Correct that in its config.json"),
    ],
)
def test_what_cannot_be_loaded_is_refused_with_its_cause(tmp_path, change, said):
    file = write_foreign(tmp_path, "llama") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(KilnlineError, match=said):
        load_model(tmp_path)
