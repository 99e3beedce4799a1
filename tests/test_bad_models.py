"""Models that diverged, got worse or were damaged end in a clear result or a clear error."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kilnline.branches.mae.sources.offsets import metadata_offsets
from kilnline.cli.main import main
from kilnline.compare.revisions import read_at
from kilnline.core.errors import KilnlineError
from kilnline.scoring.evaluation import Headline, write_evaluation
from tests import imagery, tuning
from tests.corpora import PARAGRAPHS
from tests.outputs import EVALUATION
from tests.project import ROOT, Project

CHAT = ROOT / "tests/stored/0.2/chat/export"


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.mark.slow
def test_a_loss_whose_perplexity_no_float_holds_is_reported(tmp_path, capsys):
    (tmp_path / "corpus.txt").write_text(PARAGRAPHS)
    project = Project(tmp_path, *tuning.TINY, "text.source=corpus.txt", "text.train.lr=150")
    project.repro()
    assert "worse than the best baseline" in project.output
    export = tmp_path / "data/text/export"
    assert main(["score", str(export), str(tmp_path / "corpus.txt"), "--json"]) == 0
    for text in ((tmp_path / "reports/text/metrics.json").read_text(), capsys.readouterr().out):
        scores = strict_json(text)
        assert scores["loss"] > 710 and scores["perplexity"] is None


@pytest.mark.parametrize("weight", [math.nan, 3e38])
def test_a_model_without_finite_outputs_is_refused_by_every_command(tmp_path, capsys, weight):
    export = shutil.copytree(CHAT, tmp_path / "export")
    weights = load_file(export / "model.safetensors")
    weights["model.norm.weight"] = torch.full_like(weights["model.norm.weight"], weight)
    save_file(weights, export / "model.safetensors")
    (tmp_path / "a.txt").write_text("The kiln is warm.")
    for command, text in (("score", tmp_path / "a.txt"), ("generate", "The"), ("chat", "Hello")):
        assert main([command, str(export), str(text)]) == 1
        assert "not finite" in capsys.readouterr().err


def test_no_branch_writes_a_score_that_is_not_finite(tmp_path):
    with pytest.raises(KilnlineError, match=r"by_type\.pendulum is inf.*lower train\.lr"):
        write_evaluation(EVALUATION, {"by_type": {"pendulum": math.inf}}, tmp_path, tmp_path)
    broken = replace(EVALUATION, headline=Headline("error", math.nan, True))
    with pytest.raises(KilnlineError, match=r"headline\.value is nan"):
        write_evaluation(broken, {}, tmp_path, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_mae_warns_when_validation_got_worse(tmp_path):
    # The rate climbs for the whole run, to far more than the model bears.
    train = "mae.train={steps: 20, warmup: 0.95, lr: 2, batch_size: 8, validations: 5}"
    project = Project(tmp_path, *imagery.TINY, train)
    project.repro()
    validations = project.json("data/mae/model/training.json")["validation"]
    errors = [entry["masked_patch_mse"] for entry in validations]
    warning = f"Validation got worse towards the end: its loss was {min(errors):.4g} at step"
    page = (tmp_path / "reports/mae/index.html").read_text()
    for text in (project.output, page, project.kilnline("summary").stdout):
        assert warning in text and "mae.train.keep: best" in text


def test_a_damaged_chat_template_is_refused(tmp_path, capsys):
    export = shutil.copytree(CHAT, tmp_path / "export")
    template = export / "chat_template.jinja"
    template.write_bytes(template.read_bytes().replace(b"role", b"r\xffle", 1))
    assert main(["chat", str(export), "Hello"]) == 1
    assert "chat_template.jinja is damaged: byte" in capsys.readouterr().err


def test_damaged_bytes_in_a_commit_are_refused(tmp_path):
    project = Project(tmp_path)
    (tmp_path / "params.yaml").write_bytes(b"preset: sm\xffke\n")
    project.commit()
    with pytest.raises(KilnlineError, match=r"params\.yaml of commit HEAD is damaged: byte 10"):
        read_at(tmp_path, "HEAD", "params.yaml")


def test_damaged_sentinel_metadata_gives_no_other_offset(tmp_path):
    whole = (
        b'<n1:Product xmlns:n1="urn:test"><BOA_QUANTIFICATION_VALUE>10000'
        b'</BOA_QUANTIFICATION_VALUE><BOA_ADD_OFFSET band_id="1">-1000</BOA_ADD_OFFSET>'
        b"</n1:Product>"
    )
    file = tmp_path / "MTD_MSIL2A.xml"
    file.write_bytes(whole)
    assert list(metadata_offsets(file).values())[:2] == [0, -0.1]
    for damaged in (whole.replace(b"-1000", b"-1\xff00"), whole.partition(b"<BOA_ADD")[0]):
        file.write_bytes(damaged)
        with pytest.raises(KilnlineError, match="is damaged"):
            metadata_offsets(file)
