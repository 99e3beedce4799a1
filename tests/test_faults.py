"""The quick part of the fault campaign, and faults that need no pipeline."""

import json
import os
import subprocess
import sys

import pytest
import torch

from kilnline.core.errors import KilnlineError, run_reporting_errors
from kilnline.core.processes import parallel_map
from kilnline.engine import memory
from kilnline.export.folder import describe_export, read_export
from kilnline.project.cache import cache_folder, cached_files, locked_outputs
from kilnline.tokens.packed import TokenFile
from tests.outputs import write_outputs
from tests.pipelines import ToyProject
from tests.project import ENVIRONMENT, ROOT
from tests.tiny import write_tiny_tokens

pytestmark = pytest.mark.slow


def test_the_quick_campaign():
    command = [sys.executable, "-m", "tests.faults", "--quick", "--branches", "text"]
    result = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "| kill -9 | 2 |" in result.stdout


def test_a_reader_that_has_left_ends_a_command_quietly():
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    command = [sys.executable, "-m", "kilnline", "check"]
    with open(writing_end, "wb") as pipe:
        result = subprocess.run(
            command, cwd=ROOT, env=ENVIRONMENT, stdout=pipe, stderr=subprocess.PIPE
        )
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_command_works_without_a_standard_output():
    command = ["sh", "-c", '"$0" -m kilnline check >&-', sys.executable]
    result = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_named_run_takes_nothing_damaged_from_the_cache(tmp_path):
    project = ToyProject(tmp_path)
    project.kilnline("run", "--target", "fetch")
    sound = (tmp_path / "out/fetch").read_text()
    (stored,) = cached_files(cache_folder(tmp_path), locked_outputs(tmp_path)["fetch"][0]).values()
    stored.unlink()
    stored.write_text("rot")
    stored.chmod(0o444)
    (tmp_path / "out/fetch").unlink()
    (tmp_path / "dvc.lock").write_text("")
    output = project.kilnline("run", "--target", "fetch").stdout
    assert "dvc.lock was damaged" in output and "fetch was damaged" in output
    assert (tmp_path / "out/fetch").read_text() == stored.read_text() == sound


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="not limited")
def test_memory_beyond_what_is_spare_gets_advice(monkeypatch, capsys):
    monkeypatch.setattr(memory, "spare_bytes", lambda: 2**26)

    def take():
        torch.empty(2**32, dtype=torch.uint8)

    with memory.refusing_excess():
        assert run_reporting_errors(take) == 1
    assert "choose a smaller model" in capsys.readouterr().err
    assert run_reporting_errors(take) == 0


def test_jobs_are_not_read_far_ahead():
    taken = []
    jobs = (taken.append(at) or at for at in range(19))
    ahead = [len(taken) - at for at in parallel_map(abs, jobs, 2)]
    assert len(ahead) == 19 and max(ahead) == 5


def test_a_stored_file_that_lacks_a_key_is_named(tmp_path):
    manifest = write_tiny_tokens(tmp_path) / "tokens.json"
    manifest.write_text(manifest.read_text().replace("block_size", "block"))
    with pytest.raises(KilnlineError, match=r"tokens\.json lacks 'block_size'"):
        TokenFile(tmp_path, "train")


def test_weights_that_changed_after_export_are_pointed_out(tmp_path, capsys):
    write_outputs(tmp_path)
    weights = tmp_path / "export/model.safetensors"
    weights.write_bytes(b"as trained")
    describe_export(weights.parent, "text", tmp_path, about="", usage="")
    assert read_export(weights.parent, "text") == json.loads(
        (tmp_path / "export/kilnline.json").read_text()
    )
    assert capsys.readouterr().err == ""
    weights.write_bytes(b"as trainee")
    read_export(weights.parent, "text")
    assert "model.safetensors was changed or damaged" in capsys.readouterr().err
