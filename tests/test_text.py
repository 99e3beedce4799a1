import functools
import json
import math

import numpy as np
import pytest
import torch

from kilnline.branches.text.data.corpus import corpus_files, read_documents
from kilnline.branches.text.data.settings import TokenizerSettings
from kilnline.branches.text.sampling import Sampling, draw, generate
from kilnline.branches.text.tokenize import encode_documents, sample, write_tokenizer, write_tokens
from kilnline.cli.main import main
from kilnline.core.errors import KilnlineError
from kilnline.lm.models import load_with_tokenizer
from kilnline.shards.cache import open_shards
from kilnline.tokens.bpe import load_tokenizer, special_ids
from tests.browser import check_report
from tests.corpora import DOCUMENTS, PARAGRAPHS, ingested, json_lines, write_files
from tests.project import SHARED, STAGES, Project, needs_shared
from tests.tiny import QUIET, perturbed_model, tiny_tokenizer


def test_special_spellings_stay_text():
    tokenizer, text = tiny_tokenizer(), "a <eos> b <pad><bos>"
    (run,) = encode_documents(tokenizer, [text])
    assert run.tokens[0] == 1 and run.tokens[-1] == 2 and run.tokens[1:-1].min() > 2
    assert tokenizer.decode(run.tokens.tolist()) == text


def tokenized(tmp_path, text, **values):
    """The tokenizer and its statistics, after both stages have run on this text."""
    corpus = ingested(write_files(tmp_path / "source", {"a.txt": text})).folder
    statistics = write_tokenizer(corpus, TokenizerSettings(**values), tmp_path)
    with open_shards(QUIET) as shards:
        write_tokens(corpus, tmp_path, 32, shards, tmp_path)
    return load_tokenizer(tmp_path), statistics


def given(tmp_path, change):
    stored = json.loads(tiny_tokenizer().to_str())
    change(stored)
    (tmp_path / "given.json").write_text(json.dumps(stored))
    return str(tmp_path / "given.json")


def _letters(unknown):
    pieces = [[one, -1.0] for one in ("<unk>", "<eos>", *map(chr, range(32, 127)))]
    model = {"type": "Unigram", "unk_id": unknown, "vocab": pieces}
    others = {"pre_tokenizer": None, "post_processor": None, "added_tokens": []}
    return lambda stored: stored.update(model=model, decoder={"type": "Fuse"}, **others)


@pytest.mark.parametrize(
    ("change", "text", "said"),
    [
        (_letters(0), PARAGRAPHS, "does not give the text back: .*№.* becomes .*<unk>"),
        (_letters(None), PARAGRAPHS, "cannot encode the corpus"),
        (_letters(0), "\n\n".join(f"{at} <eos>" for at in range(99)), "for that special token"),
        (lambda one: one.update(normalizer={"type": "Lowercase"}), PARAGRAPHS.upper(), "back"),
        (lambda one: one.update(decoder=None), PARAGRAPHS, "does not give the text back"),
        (lambda one: one["model"].update(dropout=0.1), PARAGRAPHS, "differently each time"),
        (lambda one: one["model"]["vocab"].update(extra=40), PARAGRAPHS, "id 40 to two tokens"),
        (lambda one: one["model"]["vocab"].update(extra=2**30), PARAGRAPHS, "but ids up to"),
    ],
    ids=range(8),
)
def test_a_tokenizer_that_would_give_a_false_score_is_refused(
    tmp_path, monkeypatch, change, text, said
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KilnlineError, match=f"^text.tokenizer.file: .*{said}"):
        tokenized(tmp_path, text, file=given(tmp_path, change))


def test_text_that_is_lost_beyond_the_sample_is_noticed_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kilnline.branches.text.tokenize._MEASURED_BYTES", 1)
    text = "\n\n".join([*map(str, range(300)), "№"])
    with pytest.raises(KilnlineError, match="does not give the text back"):
        tokenized(tmp_path, text, file=given(tmp_path, _letters(0)))
    assert (tmp_path / "tokenizer.json").exists()


def test_special_tokens_get_ids_above_a_tokenizers_largest(tmp_path, monkeypatch):
    def with_holes(stored):
        vocab = stored["model"]["vocab"]
        stored["model"]["vocab"] = {key: 2 * at for key, at in vocab.items() if at > 2}
        stored.update(
            post_processor=None,
            added_tokens=[stored["added_tokens"][0] | {"id": 700, "content": "<x>"}],
        )

    monkeypatch.chdir(tmp_path)
    tokenizer, statistics = tokenized(tmp_path, PARAGRAPHS, file=given(tmp_path, with_holes))
    assert special_ids(tokenizer) == (701, 702, 703) and statistics["vocab_size"] == 704
    assert tokenizer.token_to_id("<x>") == 700
    ids = [one.encode(DOCUMENTS[0]).ids[1:] for one in (tokenizer, tiny_tokenizer())]
    assert ids[0] == [2 * at for at in ids[1]]


@needs_shared
def test_the_sample_tokenizers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = sorted(SHARED.glob("cases/*tokenizer*/*.json"))
    assert len(files) == 5
    for file in files:
        run = functools.partial(
            tokenized, tmp_path, file.with_name("c.txt").read_text(), file=str(file)
        )
        if "holes" in file.parent.name:
            largest = max(json.loads(file.read_text())["model"]["vocab"].values())
            assert min(special_ids(run()[0])) == largest + 1
        else:
            with pytest.raises(KilnlineError, match=r"text\.tokenizer\.file"):
                run()


def test_the_bpe_trains_on_a_bounded_seeded_sample_of_all_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = write_files(
        tmp_path / "all", {f"{at}.txt": PARAGRAPHS.replace("«", f"{at}«") for at in range(4)}
    )
    files = corpus_files(ingested(source).folder, "train")
    one, again, other = (list(sample(files, 10_000, seed)) for seed in (0, 0, 1))
    assert one == again != other and 7000 < len(json_lines(one)) < 13_000
    assert {text.partition("«")[0][-1] for text in one} == set("0123")
    assert len(list(sample(files, 1e9, 0))) == sum(file.documents for file in files)
    statistics = tokenized(tmp_path, PARAGRAPHS, vocab_size=300, sample_megabytes=0.005)[1]
    assert statistics["n_measured_documents"] < statistics["n_train_documents"] / 2


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("text")
    (root / "corpus.txt").write_text(PARAGRAPHS)
    tiny_tokenizer().save(str(root / "mine.json"))
    changes = ["text.source=corpus.txt", "text.tokenizer.file=mine.json", "text.train.steps=40"]
    weak = "text.model={hidden: 32, init: default}"  # so that it loses to a baseline
    project = Project(root, "branches=[text]", weak, *changes)
    project.run_here("text")
    return project


@pytest.mark.slow
def test_bits_per_byte_equal_a_direct_computation(project):
    model, tokenizer = load_with_tokenizer(project.root / "data/text/export")
    assert tokenizer.get_vocab() == tiny_tokenizer().get_vocab()
    documents = list(read_documents(project.root / "data/text/dataset", "val"))
    rows = [torch.tensor([[*tokenizer.encode(text).ids, 2]]) for text in documents]
    nats = [model(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows]
    items = project.json("data/text/evaluation/evaluation.json")["items"]
    ours = np.array([item["value"] * item["weight"] for item in items]) * math.log(2)
    assert np.isclose(ours, nats, rtol=1e-4).mean() > 0.6  # the others straddle two rows
    metrics = project.json("reports/text/metrics.json")
    size = len("\n".join(documents).encode()) + 1
    assert metrics["bits_per_byte"] == pytest.approx(ours.sum() / math.log(2) / size)
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))
    assert metrics["bits_per_byte"] < metrics["unigram"]["bits_per_byte"]


def test_the_verdict_names_the_best_baseline_and_admits_a_loss(project):
    metrics = project.json("reports/text/metrics.json")
    own, counting, xz = (one["bits_per_byte"] for one in (metrics, metrics["ngram"], metrics["xz"]))
    assert counting < min(own, xz)
    evaluation = project.json("data/text/evaluation/evaluation.json")
    assert (
        f"{own / counting - 1:.1%} worse than the best baseline, a 4-gram model of all of the "
        f"training text ({counting:.{evaluation['headline']['decimals']}f})"
    ) in evaluation["verdict"]


def test_the_report_works_in_a_browser(project):
    assert "bits a byte" in check_report(project.root / "reports/text/index.html")


def test_generate_is_seeded(project, capsys):
    def written(*options):
        assert main(["generate", str(project.root / "data/text/export"), "the", *options]) == 0
        return capsys.readouterr().out

    assert written("--seed", "1") == written("--seed", "1") != written("--seed", "2")
    assert written("--temperature", "0") == written("--top-k", "1") == written("--top-p", "1e-9")
    assert main(["generate", str(project.root / "data/text/export"), "the", "--top-p", "2"]) == 1


def test_generation_goes_on_past_the_block_size():
    model = perturbed_model("llama")
    model.lm_head.weight.data[2] = 0
    sampling = Sampling(max_tokens=90, temperature=0)
    assert len("".join(generate(model, tiny_tokenizer(), "clay " * 60, sampling))) >= 45


def test_top_p_keeps_the_smallest_sufficient_set():
    logits, generator = torch.tensor([0.1, 0.5, 0.3, 0.1]).log(), torch.Generator().manual_seed(0)
    sampling = Sampling(temperature=1, top_p=0.7)
    assert {draw(logits, sampling, generator) for _ in range(200)} == {1, 2}


def test_one_held_out_document_settles_nothing(tmp_path):
    (tmp_path / "one.txt").write_text("The function returns a list of names.")
    small = ("text.data.max_documents=100", "text.train.steps=2", "text.evaluate.samples=0")
    project = Project(tmp_path, "branches=[text]", "text.data.validation=one.txt", *small)
    project.run_here("text", *STAGES[:5])
    verdict = project.json("data/text/evaluation/evaluation.json")["verdict"]
    assert "too little for an interval" in verdict and "could be chance" in verdict


def test_a_corpus_shorter_than_a_block_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("short")
    (tmp_path / "b.txt").write_text("shorter")
    project = Project(
        tmp_path, "branches=[text]", "text.source=a.txt", "text.data.validation=b.txt"
    )
    with pytest.raises(KilnlineError, match="less than one block of 128"):
        project.run_here("text")
    assert not (tmp_path / "data/text/tokens").exists()
