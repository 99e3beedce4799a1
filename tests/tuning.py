"""Named runs without DVC, a stranger's tiny model, and conversations."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from kilnline.config.layers import with_overrides
from kilnline.project.absent import current_fingerprints
from kilnline.project.checks import check_project
from kilnline.project.layout import Layout
from tasks.__main__ import run_stage
from tests.project import STAGES
from tests.tiny import sentences

END = "<|endoftext|>"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TINY = (
    *("branches=[text]", "runtime={workers: 1, progress: false, device: cpu}"),
    *("text.tokenizer.vocab_size=300", "text.tokenize.block_size=32"),
    "text.model={hidden: 32, mlp: 64, layers: 1, heads: 2}",
    "text.train={steps: 40, batch_size: 8, validations: 1, precision: float32}",
    "text.evaluate={samples: 2, sample_tokens: 8}",
)
COLOURS = {"kiln": "red", "clay": "grey", "glaze": "blue", "wheel": "black"}
CHATS = [
    [
        {"role": "user", "content": f"{at} {thing}?"},
        {"role": "assistant", "content": f"It is {colour}."},
    ]
    for at in range(40)
    for thing, colour in COLOURS.items()
]


def named_run(root, name, *overrides, stages=STAGES):
    """What `kilnline run --name` leaves, made in this process."""
    folder = root / ".kilnline/runs" / name
    shutil.copytree(root / "presets", folder / "presets")
    shutil.copy(root / "dvc.yaml", folder)
    params = with_overrides(yaml.safe_load((root / "params.yaml").read_text()), overrides)
    (folder / "params.yaml").write_text(yaml.safe_dump(params))
    (branch,) = params["branches"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("KILNLINE_ORIGIN", str(root))
        for stage in ("link", *stages):
            run_stage(branch, stage)
    paths = Layout(folder, branch)
    return SimpleNamespace(
        paths=paths,
        export=paths.export,
        metrics=lambda: json.loads((paths.reports / "metrics.json").read_text()),
        page=lambda: (paths.reports / "index.html").read_text(),
    )


def due_after(root, edit, *overrides, branch="text"):
    """The stages whose fingerprints change. `edit` may return more overrides."""

    def taken(changes):
        return current_fingerprints(check_project(root, changes).branches[branch])

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        before = taken(overrides)
        more = edit()
        after = taken([*overrides, *(more if isinstance(more, list) else ())])
    return [stage for stage in STAGES if before[stage] != after[stage]]


def foreign_tokenizer(template=None, **roles):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*sentences(20), *["user assistant"] * 30], trainer)
    tokenizer.add_special_tokens([END, "<|im_start|>", "<|im_end|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=template, **roles
    )


def write_foreign(folder, kind="gpt2", template=None, **config):
    """In bfloat16, with a tied head, a table of spare rows, and no pad or start token."""
    torch.manual_seed(0)
    tokenizer = foreign_tokenizer(template, eos_token=END)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape |= {"max_position_embeddings": 48, "vocab_size": 320, "tie_word_embeddings": True}
    shape |= {} if kind == "gpt2" else {"intermediate_size": 64, "num_key_value_heads": 1}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AutoConfig.for_model(kind, **shape | ends | config)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
