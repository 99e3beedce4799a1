"""Model cards, as the Hub's own library reads them."""

import shutil

import pytest
from huggingface_hub import ModelCard

from kilnline.core.files import read_json, write_json
from kilnline.export.folder import describe_export
from kilnline.scoring.evaluation import Headline, Table, read_evaluation
from kilnline.scoring.tables import escape_markdown
from tests.odd_files import STORED
from tests.outputs import write_outputs


def card_of(data, source, params, about="", **evaluation):
    write_outputs(data, text=source, **evaluation)
    training = data / "model/training.json"
    write_json(training, read_json(training) | {"params": params})
    shutil.copy(STORED / "text/export/tokenizer.json", data / "export")
    describe_export(data / "export", "text", data, about=escape_markdown(about), usage="a /b/c")
    return ModelCard.load(data / "export/README.md")


def test_the_metadata_names_what_came_from_the_hub_and_no_licence(tmp_path):
    model = {"checkpoint": "owner/base@v1", "checkpoint_commit": "c0ffee"}
    source = "hf://datasets/owner/books@main"
    card = card_of(tmp_path, source, {"model": model}, "Tuned from owner/base@v1.")
    data = card.data
    assert (data.library_name, data.pipeline_tag) == ("transformers", "text-generation")
    assert (data.base_model, data.datasets, data.license) == ("owner/base", ["owner/books"], None)
    [result] = data.eval_results
    assert (result.dataset_type, result.metric_name) == ("owner/books", "error")
    assert result.metric_value == read_evaluation(tmp_path / "export").headline.value
    assert "Tuned from owner/base" in card.text and "//datasets/owner/books" in card.text


@pytest.mark.parametrize(
    "folder", ["/home/ada/secret plans", "~/ada_/secret", "../ada/secret", "ada/secret", "secret"]
)
def test_no_local_folder_is_named(tmp_path, folder):
    sources = [f"{folder}/a_.txt", f"{folder}/books/"]
    params = {
        "model": {"checkpoint": f"{folder}/base"},
        "evaluate": {"files": [f"{folder}/é.csv"], "end": "</s>"},
        "mixture": dict.fromkeys(sources, 1),
    }
    card = card_of(
        tmp_path,
        " + ".join(sources),
        params,
        about=f"Tuned from {folder}/base, at 3 px/s.",
        verdict="What /srv/ada/secret/first was trained on is unknown. See https://a.b/c/d.",
        tables=[Table("", ["source"], [[sources[0]]])],
        headline=Headline("error", None, True),
    )
    assert "secret" not in card.content and "ada" not in card.content
    assert (card.data.base_model, card.data.datasets, card.data.eval_results) == (None, None, None)
    for kept in ("Tuned from base, at 3 px/s.", "What first was", "//a.b/c/d", "/s&gt;", "a /b/c"):
        assert kept in card.text


@pytest.mark.parametrize(
    ("start", "name"), [("data/base/export", "base"), ("data/base/model/steps/20", "base\\@20")]
)
def test_an_earlier_branch_goes_by_its_name(tmp_path, start, name):
    card = card_of(tmp_path, "builtin", {"model": {"checkpoint": start}}, f"Tuned from {start}.")
    assert f"Tuned from {name}." in card.text
