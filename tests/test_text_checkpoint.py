"""Starting from weights."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from kilnline.branches.physics.model.start import checkpoint_tokenizer
from kilnline.branches.text.sampling import Sampling, generate
from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.export.checks import read_checks
from kilnline.lm.locate import find_model
from kilnline.lm.models import load_with_tokenizer
from kilnline.project.checks import check_project
from kilnline.tokens.bpe import special_ids
from kilnline.tokens.chat import ChatFormat
from kilnline.tokens.packed import TokenFile
from kilnline.tokens.pretrained import open_tokenizer
from kilnline.tokens.turns import Turn
from tests.corpora import DOCUMENTS, PARAGRAPHS
from tests.downloads import CHAT_MODEL, downloads, skip_unless_served
from tests.odd_files import STORED
from tests.project import STAGES, Project
from tests.tuning import END, TINY, due_after, foreign_tokenizer, named_run, write_foreign


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("tuning é")
    (root / "corpus.txt").write_text(PARAGRAPHS)
    (root / "loud.txt").write_text(PARAGRAPHS.replace("warm", "HOT"))
    write_foreign(root / "gpt")
    return Project(root, *TINY, "text.source=corpus.txt").root


@pytest.fixture(scope="module")
def base(root):
    return named_run(root, "base")


def weights_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.slow
def test_a_named_run_is_tuned_with_its_tokenizer_and_is_the_baseline(root, base):
    changes = ("text.source=loud.txt", "text.tokenizer.vocab_size=999", "text.model.hidden=64")
    tuned = named_run(
        root, "tuned", "text.model.checkpoint=base", "text.tokenize.block_size=64", *changes
    )
    for file in base.paths.tokenizer.iterdir():
        assert content_hash(tuned.paths.tokenizer / file.name) == content_hash(file)
    config = json.loads((tuned.export / "config.json").read_text())
    assert (config["hidden_size"], config["max_position_embeddings"]) == (32, 64)
    metrics = tuned.metrics()
    assert metrics["bits_per_byte"] < 0.8 * metrics["starting_model"]["bits_per_byte"]
    assert "starting model" in tuned.page() and "training helped" in tuned.page()
    assert "tuned from base" in (tuned.export / "README.md").read_text()
    params = json.loads((tuned.export / "training.json").read_text())["params"]
    assert params["model"] == {"checkpoint": "base", "lora_rank": 0}
    assert params["train"]["lr"] < 0.012 / 3


def test_training_that_changes_nothing_scores_as_the_checkpoint_did(root, base):
    changes = ("text.train.lr=1e-12", "text.train.steps=1")
    same = named_run(root, "same", f"text.model.checkpoint={base.export}", *changes).metrics()
    expected = pytest.approx(base.metrics()["bits_per_byte"], rel=1e-5)
    assert same["bits_per_byte"] == expected
    assert same["starting_model"]["bits_per_byte"] == expected


@pytest.mark.parametrize(("kind", "rank"), [("gpt2", 0), ("gpt2", 2), ("llama", 2)])
@pytest.mark.slow
def test_a_foreign_model_is_tuned_in_full_or_with_lora(root, kind, rank):
    name = f"{kind}-{rank}"
    start = write_foreign(root / "models" / name, kind)
    model = f"text.model={{checkpoint: models/{name}, lora_rank: {rank}}}"
    formats = "[gguf]" if rank else "[]"
    run = named_run(root, name, model, "text.train.steps=20", f"text.export.formats={formats}")
    assert run.metrics()["bits_per_byte"] < run.metrics()["starting_model"]["bits_per_byte"]
    assert f"What models/{name} was trained on is unknown" in run.page()
    before, after = weights_of(start), weights_of(run.export)
    assert before.keys() == after.keys()
    changed = [key for key in after if not torch.equal(before[key].float(), after[key])]
    is_linear = [key.endswith(("_proj.weight", "c_attn.weight", "c_fc.weight")) for key in changed]
    assert changed and all(is_linear) == bool(rank)
    assert bool(read_checks(run.export)) == bool(rank)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (run.export, start))
    assert ours(DOCUMENTS[0]).input_ids == theirs(DOCUMENTS[0]).input_ids
    assert len(ours) == len(theirs) and ours.eos_token == END
    # One token starts, ends and pads, and its place as the end is still predicted.
    file, manifest = TokenFile(run.paths.tokens, "val"), run.paths.tokens / "tokens.json"
    count = json.loads(manifest.read_text())["splits"]["val"]["documents"]
    labels = file.read(torch.arange(file.rows).numpy())["labels"]
    assert (labels == ours.eos_token_id).sum() == count > 0


def test_spare_rows_of_the_table_are_never_sampled(root):
    named_run(root, "spare", "text.model.checkpoint=gpt", stages=STAGES[:2])
    folder = root / ".kilnline/runs/spare/data/text/tokenizer"
    model, tokenizer = load_with_tokenizer(root / "gpt", folder)
    favoured = torch.zeros(320)
    favoured[-1], favoured[tokenizer.token_to_id("a")] = 99, 50
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + favoured)
    assert "".join(generate(model, tokenizer, "", Sampling(max_tokens=3))) == "aaa"


def test_each_file_of_a_checkpoint_reruns_the_stages_that_read_it(root, base):
    copy = shutil.copytree(base.export, root / "copy")

    def due(name):
        def edit():
            with (copy / name).open("a") as file:
                file.write(" ")

        return due_after(root, edit, "text.model.checkpoint=copy")

    assert due("model.safetensors") == ["train", "evaluate"]
    assert due("tokenizer.json") == due("lineage.index") == ["tokenizer", "train", "evaluate"]
    assert due("README.md") == due("model-f16.gguf") == []
    named = ("text.model.checkpoint=base",)
    assert due_after(root, lambda: [*named]) == ["tokenizer", "train", "evaluate"]
    assert due_after(root, lambda: ["text.model.lora_rank=2"], *named) == ["train"]
    (base.export / "extra.py").write_text("")
    assert due_after(root, (base.export / "extra.py").unlink, *named) == ["train", "evaluate"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("text.model.checkpoint=bsae", "'bsae' is neither a folder nor a run"),
        ("text.model.checkpoint=presets", "holds no config.json"),
        ("text.model.checkpoint=corpus.txt", "is no folder"),
        ("text.model.checkpiont=base", "Did you mean text.model.checkpoint"),
        ("text.model.lora_rank=4", "Set checkpoint"),
        ("text.model={checkpoint: base, lora_rank: -1}", "out of range"),
    ],
)
def test_a_wrong_name_is_refused_before_any_work(root, base, monkeypatch, change, said):
    monkeypatch.chdir(root)
    with pytest.raises(KilnlineError, match=said):
        check_project(root, [change])


def test_the_workspaces_export_can_start_a_named_run_but_not_itself(tmp_path, base, monkeypatch):
    project = Project(tmp_path, *TINY)
    shutil.copytree(base.export, tmp_path / "data/text/export")
    monkeypatch.chdir(tmp_path)
    check_project(tmp_path, ["text.model.checkpoint=data/text/export"])
    project.set("text.model.checkpoint=data/text/export")
    with pytest.raises(KilnlineError, match=r"overlaps data/text/export.*--name NAME"):
        check_project(tmp_path)


def test_a_presets_recipe_for_new_weights_is_not_used_on_trained_ones(root, base, monkeypatch):
    monkeypatch.chdir(root)
    new, tuned = (
        check_project(root, ["preset=gpu", *more]).branches["text"].settings.train
        for more in ([], ["text.model.checkpoint=base"])
    )
    assert (new.weight_decay, new.schedule) == (0.1, "wsd")
    assert (tuned.lr, tuned.weight_decay, tuned.schedule) == (None, 0.01, "linear")


@pytest.mark.parametrize(
    ("number", "changes", "said"),
    [
        (0, ["text.tokenize.block_size=49"], "block_size: 49 is more than the 48 positions"),
        (1, ["text.export.formats=[onnx]"], "text.export.formats: onnx cannot hold a gpt2"),
        (2, [f"text.model.checkpoint={STORED / 'physics/export'}"], "is a physics model"),
    ],
)
def test_what_a_checkpoint_cannot_do_is_refused_before_training(root, number, changes, said):
    with pytest.raises(KilnlineError, match=said):
        named_run(root, f"no{number}", "text.model.checkpoint=gpt", *changes, stages=STAGES[:4])


def test_models_that_would_score_falsely_are_refused(root, tmp_path, capsys):
    write_foreign(tmp_path / "bert", "bert")
    write_foreign(tmp_path / "small", vocab_size=289, eos_token_id=1)
    (write_foreign(tmp_path / "bare") / "tokenizer.json").unlink()
    for name, said in {
        "bert": "sees later tokens",
        "small": "293 tokens but the model has 289",
        "bare": "without a tokenizer",
    }.items():
        assert main(["score", str(tmp_path / name), str(root / "corpus.txt")]) == 1
        assert said in capsys.readouterr().err


def test_the_end_token_may_be_named_by_the_models_config_alone(tmp_path):
    foreign_tokenizer().save_pretrained(write_foreign(tmp_path))
    assert special_ids(open_tokenizer(tmp_path, "")) == (290, 290, 290)


def test_physics_starts_only_from_a_model_with_its_codec(root):
    with pytest.raises(KilnlineError, match="gpt is no physics model"):
        checkpoint_tokenizer(str(root / "gpt"), "kicks")
    with pytest.raises(KilnlineError, match=r"physics\.tokenizer\.codec to kicks"):
        checkpoint_tokenizer(str(STORED / "physics/export"), "frames")


@downloads
def test_a_hub_models_tokenizer_is_fetched_at_a_commit():
    folder, commit = find_model("distilbert/distilgpt2", "text", "", weights=())
    assert len(commit) == 40
    assert transformers.AutoTokenizer.from_pretrained(folder).encode("Hello world") == [15496, 995]


@downloads
def test_smollm2s_own_template_is_followed_token_for_token():
    skip_unless_served(CHAT_MODEL)
    folder = find_model(CHAT_MODEL, "text", "", weights=()).folder
    turns = [Turn("user", "2 + 2?"), Turn("assistant", "4."), Turn("user", "Sure?")]
    turns.append(Turn("assistant", "Yes,\nquite."))
    ids, is_scored = ChatFormat(open_tokenizer(folder, "")).encode(turns)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    assert ids == theirs.apply_chat_template(messages)["input_ids"]
    scored = [token for token, flag in zip(ids, is_scored, strict=True) if flag]
    assert theirs.decode(scored) == "4.<|im_end|>Yes,\nquite.<|im_end|>"
