"""A look-alike of a published Prithvi-EO-2.0 repository: its layout, with small random weights."""

import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from kilnline.core.errors import KilnlineError
from kilnline.project.fingerprint import read_fingerprint
from kilnline.project.layout import Layout
from tests.hub_server import COMMIT, NAME, serve_dataset
from tests.imagery import (
    DATES,
    MEAN,
    STD,
    TINY,
    WEIGHTS,
    kilnline,
    read_tiff,
    write_published,
    write_site,
)
from tests.project import STAGES, Project


def test_it_embeds_and_fills_with_its_own_shape_and_statistics(tmp_path):
    model, pixels = write_published(folder := tmp_path / "prithvi"), write_site(tmp_path / "in")
    assert kilnline("embed", folder, tmp_path / "in", "--out", tmp_path / "e.npz") == 0
    standard = (pixels[0] - np.reshape(MEAN, (6, 1, 1))) / np.reshape(STD, (6, 1, 1))
    expected = model.encoder(torch.tensor(standard).float()[None, :, None])[0, 1:].mean(0)
    found = np.load(tmp_path / "e.npz")["embeddings"][0]
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)
    assert kilnline("embed", folder, tmp_path / "in", "--out", tmp_path / "e.tif") == 0
    assert read_tiff(tmp_path / "e.tif").shape == (48, 4, 4)
    assert kilnline("reconstruct", folder, tmp_path / "in", "--out", tmp_path / "out") == 0
    assert read_tiff(tmp_path / f"out/filled_pixels/{DATES[1]}.tif").sum() == 36


def test_it_is_scored_on_images_smaller_than_its_window(tmp_path, capsys):
    write_published(tmp_path / "prithvi")
    for at in range(3):
        write_site(tmp_path / f"in/{at}", east=500_000 + 9000 * at, size=20)
    assert kilnline("score", tmp_path / "prithvi", tmp_path / "in", "--json") == 0
    out, warned = capsys.readouterr()
    assert json.loads(out)["ratio_to_best_baseline"] > 1 and "windows of 16 pixels" in warned
    assert kilnline("score", tmp_path / "prithvi", tmp_path / "in", "--data", "image_size=20") == 1
    assert "--data image_size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"depth": 3}, "does not fit"),
        ({"mean": MEAN[:5]}, "a mean and a positive std"),
        ({"embed_dim": None}, "pretrained_cfg.embed_dim"),
        ({"num_heads": 5}, "describes no model"),
    ],
)
def test_a_config_that_is_wrong_is_named(tmp_path, capsys, changes, message):
    write_published(tmp_path / "prithvi", **changes)
    write_site(tmp_path / "in")
    assert kilnline("embed", tmp_path / "prithvi", tmp_path / "in", "--out", tmp_path / "e") == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_training_starts_from_its_hub_name_at_a_gentle_rate(tmp_path):
    model = write_published(tmp_path / "prithvi")
    changes = ("data.image_size=16", "data.places=10", f"model.checkpoint={NAME}", "train.steps=1")
    project = Project(tmp_path / "project", *TINY, *(f"mae.{one}" for one in changes))
    script = f"from tasks.__main__ import run_stage\nfor s in {STAGES[:-1]}: run_stage('mae', s)"
    with serve_dataset(tmp_path / "prithvi") as hub:
        project.run(sys.executable, "-c", script, env=hub.environment)
    assert not any(path.endswith(".py") for path in hub.requests)
    bands = project.json("data/mae/export/band_statistics.json")
    assert (bands["mean"], bands["std"]) == (MEAN, STD)
    params = project.json("data/mae/export/kilnline.json")["params"]
    assert params["train"]["lr"] == 0.003 and params["model"]["commit"] == COMMIT
    assert "width" not in params["model"]
    trained = load_file(project.root / "data/mae/export/model.safetensors")
    for name, weight in model.named_parameters():
        torch.testing.assert_close(trained[name], weight, atol=0.01, rtol=0)


def test_a_bare_file_of_weights_is_a_start_whose_changes_are_seen(tmp_path):
    project = Project(tmp_path, *TINY, f"mae.model.checkpoint={WEIGHTS}")
    with pytest.raises(KilnlineError, match=WEIGHTS):
        project.run_here("mae", "link")
    hashes = []
    for content in ("old", "newer"):
        (tmp_path / WEIGHTS).write_text(content)
        project.run_here("mae", "link")
        hashes.append(read_fingerprint(Layout(tmp_path, "mae").fingerprint("train")).data[WEIGHTS])
    assert hashes[0] != hashes[1]


def test_a_named_size_beats_the_presets_widths(tmp_path):
    project = Project(tmp_path, "branches=[mae]", "mae.model.size=tiny", "mae.model.depth=3")
    assert project.params().branches["mae"].settings.model.shape == (192, 3, 3, 16, 512, 8, 16)
