"""ONNX and GGUF files of the language models, run in onnxruntime and llama.cpp."""

import copy
import functools
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from markdown_it import MarkdownIt
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from kilnline.branches.text.export import _USAGE as USAGE
from kilnline.core.errors import KilnlineError
from kilnline.engine.loop import train
from kilnline.export import gguf_file, onnx_file
from kilnline.export.checks import NOT_RUN, read_checks
from kilnline.export.gguf_file import check_weights, write_gguf
from kilnline.export.language import export_language_model
from kilnline.export.llama_cpp import check_in_llama_cpp
from kilnline.export.onnx_file import check_onnx, write_onnx
from kilnline.export.settings import LLAMA_SERVER_VARIABLE, ExportSettings, find_llama_server
from kilnline.lm.models import build_model, load_model, save_model
from kilnline.lm.settings import LmSettings
from kilnline.tokens.bpe import begin_with_bos, save_tokenizer, train_bpe
from tests.doors import listening
from tests.outputs import write_outputs
from tests.project import ROOT, wait_for
from tests.tiny import (
    BLOCK,
    QUIET,
    TRACEABLE,
    perturbed_model,
    sentences,
    tiny_model,
    tiny_objective,
    tiny_tokenizer,
    write_tiny_tokens,
)

pytestmark = pytest.mark.slow

ATTENTION = ("llama", "moe")
PROMPT = "it's\n```\n\\n{the} kiln is warm and"
SERVER = find_llama_server()
needs_llama_cpp = pytest.mark.skipif(SERVER is None, reason="llama-server is not installed")


def trained_branch(data, architecture):
    write_outputs(data)
    model = perturbed_model(architecture)
    objective, settings = tiny_objective(write_tiny_tokens(data / "tokens"), model, steps=40)
    train(objective, settings, QUIET, data / "checkpoints")
    save_model(model, data / "model")
    save_tokenizer(tiny_tokenizer(), data / "tokenizer")
    return data


def export(data, *formats):
    settings = ExportSettings(formats)
    folder = data / "export"
    export_language_model(folder, "text", data, settings, about="", usage=USAGE, prompt=PROMPT)
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def of(architecture):
        formats = ("onnx", "gguf") if architecture in ATTENTION else ("onnx",)
        return export(trained_branch(tmp_path_factory.mktemp(architecture), architecture), *formats)

    return of


def examples(folder, language):
    blocks = MarkdownIt().parse((folder / "README.md").read_text())
    return [block.content for block in blocks if block.info == language]


def greedy_text(folder, prompt):
    """From whole forward passes, so that it shares no cache logic with what it checks."""
    model, ids = load_model(folder), tiny_tokenizer().encode(prompt).ids
    for _ in range(30):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
        if ids[-1] == model.config.eos_token_id:
            break
    return tiny_tokenizer().decode(ids)


def run_without(modules, code, folder):
    guard = f"import sys\nsys.modules.update(dict.fromkeys({modules!r}))\n"
    variables = os.environ | {"HF_MODULES_CACHE": str(folder.parent / "modules")}
    command = [sys.executable, "-I", "-X", "utf8", "-c", guard + code]
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def probes(tokenizer=None):
    ids = (tokenizer or tiny_tokenizer()).encode(" ".join(sentences(12, seed=2))).ids
    return torch.tensor(ids[:48]).view(4, 12)


@pytest.mark.parametrize("architecture", TRACEABLE)
def test_the_cards_onnx_example_writes_the_torch_models_greedy_text(exported, architecture):
    folder = exported(architecture)
    code = examples(folder, "python")[1]
    written = run_without(["kilnline", "torch", "transformers"], code, folder)
    assert len(written) > len(PROMPT) + 10
    assert written == greedy_text(folder, PROMPT) + "\n"


def test_the_cards_transformers_example_writes_the_greedy_text(exported):
    folders = [exported(architecture) for architecture in TRACEABLE]
    code = "".join(
        f"import os\nos.chdir({str(folder)!r})\n{examples(folder, 'python')[0]}"
        for folder in folders
    )
    expected = "".join(greedy_text(folder, "The") + "\n" for folder in folders)
    assert run_without(["kilnline"], code, folders[0]) == expected


@needs_llama_cpp
@pytest.mark.parametrize("architecture", ATTENTION)
def test_the_cards_llama_cpp_example_writes_the_greedy_text(exported, architecture):
    folder = exported(architecture)
    program, *arguments = shlex.split(examples(folder, "sh")[0])
    command = [Path(SERVER).with_name(program), *arguments, "--threads", "1"]
    expected, options = greedy_text(folder, PROMPT).strip(), {"capture_output": True, "text": True}
    for _ in range(50):  # on a busy machine, llama.cpp may exit before it has printed everything
        done = subprocess.run(command, cwd=folder, input="", check=True, **options)
        written = done.stdout.replace(" [end of text]", "").strip()
        if written == expected or not expected.startswith(written):
            break
    assert written == expected
    ran = {check.file for check in read_checks(folder) if check.run_in == "llama.cpp"}
    assert ran == {"model-f16.gguf", "model-q8_0.gguf"}
    assert NOT_RUN not in (folder / "README.md").read_text()


def write_local_task(folder, configuration, row):
    """`datasets` takes a local folder before the Hub's data set of the same name."""
    folder.mkdir(parents=True)
    (folder / "rows.jsonl").write_text(json.dumps(row))
    files = [{"split": split, "path": "rows.jsonl"} for split in ("train", "validation", "test")]
    card = {"configs": [{"config_name": configuration, "data_files": files}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")


@pytest.mark.skipif(not shutil.which("lm_eval"), reason="lm-evaluation-harness is not installed")
def test_the_harness_command_of_the_docs_scores_an_export(exported, tmp_path):
    shutil.copytree(exported("llama"), tmp_path / "data/text/export")
    choices = ["warm the is", "the kiln is warm"]  # the model has only seen the longer one
    story = {"activity_label": "a", "ctx_a": "the clay is warm", "ctx_b": "and", "label": "1"}
    write_local_task(tmp_path / "Rowan/hellaswag", "default", story | {"endings": choices})
    question = {"question": "a", "choices": {"text": choices, "label": ["A", "B"]}}
    write_local_task(tmp_path / "allenai/ai2_arc", "ARC-Easy", question | {"answerKey": "B"})
    page = (ROOT / "docs/scoring.md").read_text().replace("\\\n", "")
    command = shlex.split(re.search(r"^lm_eval .*", page, re.MULTILINE)[0])
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}
    subprocess.run([*command, "--output_path", "found"], cwd=tmp_path, env=variables, check=True)
    (file,) = tmp_path.glob("found/**/results*.json")
    results = json.loads(file.read_text())["results"]
    scores = {task: found["acc_norm,none"] for task, found in results.items()}
    assert scores == {"hellaswag": 1, "arc_easy": 1}


def test_onnx_has_the_same_bytes_each_time_and_no_local_path(exported, tmp_path):
    folder = exported("gru")
    write_onnx(load_model(folder), tmp_path / "again.onnx")
    content = (tmp_path / "again.onnx").read_bytes()
    assert content == (folder / "model.onnx").read_bytes()
    assert str(ROOT).encode() not in content and b"site-packages" not in content


@pytest.mark.parametrize("architecture", TRACEABLE)
@pytest.mark.parametrize("factor", [1.2, torch.nan])
def test_an_onnx_file_of_other_weights_fails(exported, architecture, factor):
    folder = exported(architecture)
    model = load_model(folder)
    *_, last = (w for name, w in model.named_parameters() if re.search(r"\b(o|out)_proj", name))
    last.data *= factor
    with pytest.raises(KilnlineError, match=r"model\.onnx does not match.*remove onnx"):
        check_onnx(model, folder / "model.onnx", probes())


@needs_llama_cpp
def test_a_gguf_file_that_loads_but_is_wrong_fails(exported, tmp_path):
    model, path = load_model(exported("llama")), tmp_path / "model.gguf"
    wrong = copy.deepcopy(model)
    for layer in wrong.model.layers:  # as if q and k had been written in transformers' order
        for weight in (layer.self_attn.q_proj.weight, layer.self_attn.k_proj.weight):
            weight.data = weight.view(2, -1, 2, 32).transpose(1, 2).reshape(32, 32)
    write_gguf(wrong, tiny_tokenizer(), path, "f16")
    with pytest.raises(KilnlineError, match="weight error"):
        check_weights(model, path, "f16")
    with pytest.raises(KilnlineError, match="log-probability difference"):
        check_in_llama_cpp(SERVER, model, tiny_tokenizer(), path, "f16", probes())


@needs_llama_cpp
def test_a_gguf_file_with_other_merges_fails(exported, tmp_path):
    model, stored = load_model(exported("llama")), json.loads(tiny_tokenizer().to_str())
    del stored["model"]["merges"][5:]
    write_gguf(model, Tokenizer.from_str(json.dumps(stored)), tmp_path / "model.gguf", "f16")
    with pytest.raises(KilnlineError, match="other token ids"):
        check_in_llama_cpp(
            SERVER, model, tiny_tokenizer(), tmp_path / "model.gguf", "f16", probes()
        )


@needs_llama_cpp
@pytest.mark.parametrize(("vocabulary", "splits_digits"), [(259, False), (300, True)])
def test_gguf_holds_odd_widths_and_other_tokenizers(tmp_path, vocabulary, splits_digits):
    tokenizer = train_bpe([*sentences(20), *["1234.50"] * 99], vocabulary)
    begin_with_bos(tokenizer)
    if splits_digits:
        digits = pre_tokenizers.Digits(individual_digits=True)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    shape = LmSettings("moe", hidden=40, heads=2, mlp=48, layers=1, experts=3, init="orthogonal")
    model, path = build_model(shape, tokenizer, BLOCK, seed=0).eval(), tmp_path / "model.gguf"
    write_gguf(model, tokenizer, path, "q8_0")
    tokens, scores = check_in_llama_cpp(SERVER, model, tokenizer, path, "q8_0", probes(tokenizer))
    assert tokens.difference == 0 and scores.difference < 0.005


@needs_llama_cpp
def test_llama_cpp_does_mistake_one_active_expert(tmp_path):
    model = tiny_model("moe", active_experts=1, init="orthogonal").eval()
    model.lm_head.weight.data *= 10  # as decided as a trained model
    write_gguf(model, tiny_tokenizer(), tmp_path / "model.gguf", "f16")
    with pytest.raises(KilnlineError, match="log-probability difference"):
        check_in_llama_cpp(
            SERVER, model, tiny_tokenizer(), tmp_path / "model.gguf", "f16", probes()
        )


@needs_llama_cpp
def test_a_file_that_llama_cpp_cannot_load_is_named_with_its_reason(tmp_path):
    (tmp_path / "cut.gguf").write_bytes(b"GGUF")
    with pytest.raises(KilnlineError, match=r"could not run cut\.gguf \(it did not start; .+\)"):
        check_in_llama_cpp(SERVER, None, tiny_tokenizer(), tmp_path / "cut.gguf", "f16", probes())


@needs_llama_cpp
def test_llama_server_opens_no_port_and_ends_with_a_killed_stage(exported):
    code = (
        "import sys, pathlib\nfrom kilnline.export.llama_cpp import llama_server\n"
        "with llama_server(sys.argv[1], pathlib.Path(sys.argv[2]), 8):\n    input('ready\\n')"
    )
    command = [sys.executable, "-c", code, SERVER, exported("llama") / "model-f16.gguf"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as stage:
        assert stage.stdout.readline() == b"ready\n"
        [server] = psutil.Process(stage.pid).children()
        open_ports = listening(stage.pid)
        stage.send_signal(signal.SIGKILL)
    assert not open_ports

    def has_ended():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, 60)


def test_without_llama_cpp_the_export_says_what_was_not_checked(tmp_path, monkeypatch, capsys):
    data = trained_branch(tmp_path, "llama")
    monkeypatch.delenv(LLAMA_SERVER_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    folder = export(data, "gguf")
    assert [check.run_in for check in read_checks(folder)] == ["gguf's reader"] * 2
    assert NOT_RUN in (folder / "README.md").read_text()
    assert NOT_RUN in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (LmSettings("mamba"), "cannot hold a mamba model"),
        (LmSettings("gru"), "cannot hold a gru model"),
        ("prithvi", "cannot hold a prithvi model"),
        (LmSettings("moe", active_experts=1), "one active expert"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(model, problem):
    ExportSettings(("onnx",)).require_support(model)
    with pytest.raises(KilnlineError, match=f"export.formats: gguf .*{problem}"):
        ExportSettings(("onnx", "gguf")).require_support(model)


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": normalizers.Lowercase()},
        {"pre_tokenizer": pre_tokenizers.Whitespace()},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)},
    ],
)
def test_a_tokenizer_that_gguf_cannot_hold_is_refused(tmp_path, change):
    tokenizer, path = copy.deepcopy(tiny_tokenizer()), str(tmp_path / "tokenizer.json")
    tokenizer.save(path)
    ExportSettings(("gguf",)).require_support(LmSettings(), path)
    for name, value in change.items():
        setattr(tokenizer, name, value)
    tokenizer.save(path)
    with pytest.raises(KilnlineError, match="cannot hold this tokenizer"):
        ExportSettings(("gguf",)).require_support(LmSettings(), path)


@pytest.mark.parametrize(("name", "package"), [("onnx", "onnxscript"), ("gguf", "gguf")])
def test_a_missing_extra_names_its_install_command(monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert importlib.util.find_spec(package) is None
    with pytest.raises(KilnlineError, match=f"Run: pip install .*{package}"):
        ExportSettings((name,)).require_support(LmSettings())


def test_a_misnamed_llama_server_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv(LLAMA_SERVER_VARIABLE, str(tmp_path))
    with pytest.raises(KilnlineError, match=f"{LLAMA_SERVER_VARIABLE} .* not a program"):
        ExportSettings(("gguf",)).require_support(LmSettings())


@pytest.mark.parametrize("architecture", ATTENTION)
def test_onnx_and_gguf_follow_the_options_that_they_accept(architecture, tmp_path):
    options = {"num_key_value_heads": 2, "tie_word_embeddings": True, "rope_theta": 50}
    ExportSettings(("onnx", "gguf")).require_support(LmSettings(architecture, options=options))
    model, probes = (
        perturbed_model(architecture, heads=4, options=options),
        torch.randint(40, 90, (4, 12)),
    )
    checks = gguf_file.add_files(tmp_path, model, tiny_tokenizer(), probes)
    assert any(check.run_in == "llama.cpp" for check in checks) == bool(SERVER)
    options["hidden_act"] = "relu2"
    model = perturbed_model(architecture, heads=4, options=options)
    (check,) = onnx_file.add_files(tmp_path, model, tiny_tokenizer(), probes)
    assert check.difference <= check.limit
    with pytest.raises(KilnlineError, match=r"gguf cannot hold model\.options\.hidden_act: relu2"):
        ExportSettings(("gguf",)).require_support(LmSettings(architecture, options=options))
