"""The branch from source to export, and the commands that use an export."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import rasterio
import torch
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file

from kilnline.branches.mae.export import check_encoder
from kilnline.branches.mae.inference import reconstruct
from kilnline.branches.mae.inference.inputs import load_export
from kilnline.core.errors import KilnlineError
from kilnline.core.files import content_hash
from kilnline.export.checks import read_checks
from kilnline.scoring.evaluation import read_evaluation
from tests.browser import check_report
from tests.hub_server import COMMIT, NAME, serve_dataset
from tests.imagery import (
    DATES,
    NODATA,
    TINY,
    kilnline,
    perturbed,
    read_tiff,
    write_npz,
    write_site,
    write_tiff,
)
from tests.project import SHARED, STAGES, Project, needs_shared


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("mae")
    changes = ("mae.train={epochs: 16, batch_size: 16, lr: 0.01}", "mae.export.formats=[onnx]")
    project = Project(root, *TINY, *changes)
    project.run_here("mae")
    return project


@pytest.fixture(scope="module")
def export(project):
    return project.root / "data/mae/export"


@pytest.mark.slow
def test_scores_beat_the_band_mean_and_say_that_the_data_is_synthetic(project):
    metrics, folder = project.json("reports/mae/metrics.json"), project.root / "data/mae/evaluation"
    evaluation, mse = read_evaluation(folder), "masked_patch_mse"
    assert metrics[mse] < 0.7 * metrics["band_mean"][mse]
    assert metrics["psnr"] > metrics["band_mean"]["psnr"]
    assert metrics["without_coordinates"][mse] != metrics[mse]
    baselines = ("band_mean", "temporal_mean", "spatial_interpolation", "blending")
    best = min(metrics[key][mse] for key in baselines)
    assert metrics[mse] < 0.7 * metrics["untrained"][mse]
    assert metrics["ratio_to_best_baseline"] == pytest.approx(metrics[mse] / best)
    values, weights = zip(*[(item.value, item.weight) for item in evaluation.items], strict=True)
    assert np.average(values, weights=weights) == pytest.approx(metrics[mse])
    titles = [one.title for one in (*evaluation.tables, *evaluation.charts)]
    texts = [evaluation.verdict, evaluation.headline.name, *titles]
    assert metrics["synthetic"] and all("synthetic" in text for text in texts)
    by_epoch = evaluation.charts[1]
    assert by_epoch.x == list(range(1, 17))
    assert by_epoch.series[mse][-1] == pytest.approx(metrics[mse], rel=1e-4)
    assert len(evaluation.pictures) == 3
    assert all(np.std(Image.open(folder / one.file)) > 10 for one in evaluation.pictures)


def test_the_report_works_in_a_browser(project):
    assert "ynthetic" in check_report(project.root / "reports/mae/index.html")


def test_the_cards_example_runs_without_kilnline(export):
    (code,) = re.findall(r"```python\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)
    metadata = ModelCard.load(export / "README.md").data
    assert (metadata.library_name, metadata.pipeline_tag) == ("pytorch", "image-feature-extraction")
    blocked = "import sys; sys.modules['kilnline'] = None\n"
    command = [sys.executable, "-B", "-c", blocked + code]
    done = subprocess.run(command, cwd=export, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shape, difference = done.stdout.splitlines()
    assert shape == "torch.Size([1, 32])" and float(difference) < 1e-4


def test_the_onnx_check_fails_on_other_weights_and_the_file_holds_no_paths(export):
    model, _ = load_export(export)
    with pytest.raises(KilnlineError, match="does not match the torch model"):
        check_encoder(perturbed(model).cpu().encoder, export / "encoder.onnx")
    assert [check.file for check in read_checks(export)] == ["encoder.onnx"]
    assert b"prithvi.py" not in (export / "encoder.onnx").read_bytes()


def test_embeddings_are_the_encoders_mean_feature(export, tmp_path):
    arrays = write_npz(tmp_path / "train.npz")
    assert kilnline("embed", export, tmp_path, "--out", tmp_path / "out.npz") == 0
    model, bands = load_export(export)
    mean, std = (np.reshape(one, (6, 1, 1, 1)) for one in (bands.mean, bands.std))
    inputs = ((arrays["pixels"] - mean) / std, arrays["temporal_coords"], arrays["location_coords"])
    expected = model.cpu().encoder(*(torch.tensor(one).float() for one in inputs))[:, 1:].mean(1)
    found = np.load(tmp_path / "out.npz")
    np.testing.assert_allclose(found["embeddings"], expected.detach(), atol=1e-4)
    assert (found["format"], found["format_version"]) == ("kilnline-embeddings", 1)


def test_each_geotiff_gets_an_embedding_that_ignores_its_clouds(export, tmp_path, capsys):
    pixels = write_site(tmp_path / "a", size=21)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    pixels[1, :, 3:9, 5:11] = 5
    other = write_tiff(tmp_path / "b" / f"{DATES[1]}.tif", pixels[1])
    bare = write_tiff(tmp_path / "bare.tif", pixels[0], crs=None)
    assert kilnline("embed", export, tmp_path / "a", other, bare, "--out", tmp_path / "e.npz") == 0
    found = np.load(tmp_path / "e.npz")
    vectors = found["embeddings"]
    assert vectors.shape == (5, 32) and np.isfinite(vectors).all()
    assert np.array_equal(vectors[1], vectors[3]) and not np.allclose(vectors[0], vectors[4])
    assert found["names"][3] == str(other) and found["temporal_coords"][3].tolist() == [2020, 105]
    assert found["usable_share"][:3] == pytest.approx([1, 1 - 36 / 441, 1 - 42 / 441])
    assert "lack a CRS" in capsys.readouterr().err


def test_reconstruct_fills_gaps_and_keeps_everything_else(export, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reconstruct, "_BLOCK_PIXELS", 8)
    pixels = write_site(tmp_path / "in", size=21)
    assert kilnline("reconstruct", export, tmp_path / "in", "--out", tmp_path / "out") == 0
    assert re.findall(r"filled (\d+)", capsys.readouterr().out) == ["0", "36", "42"]
    assert sorted(file.stem for file in (tmp_path / "out").glob("*.tif")) == list(DATES)
    for day, before in zip(DATES, pixels, strict=True):
        with (
            rasterio.open(tmp_path / "in" / f"{day}.tif") as source,
            rasterio.open(tmp_path / "out" / f"{day}.tif") as output,
        ):
            assert output.meta == source.meta and output.read_masks().all()
            after = output.read()
        clear = (before != NODATA).all(0) & (before[0] != 20_000)
        assert np.array_equal(after[:, clear], before[:, clear])
        assert np.array_equal(read_tiff(tmp_path / "out/filled_pixels" / f"{day}.tif")[0], ~clear)
        assert after.min() > -1000 and after.max() < 10_000


def test_widening_fills_the_rim_of_cloud_that_a_mask_misses(export, tmp_path, monkeypatch):
    monkeypatch.setattr(reconstruct, "_BLOCK_PIXELS", 8)
    pixels, rim = write_site(tmp_path / "in", size=21)[1], np.zeros((21, 21), bool)
    rim[1:11, 3:13] = True
    image = write_tiff(tmp_path / f"in/{DATES[1]}.tif", np.where(rim, np.int16(20_000), pixels))
    words = ("reconstruct", export, image, tmp_path / "in", "--out", tmp_path / "f.tif", "--widen")
    assert kilnline(*words, 2) == 0 and read_tiff(tmp_path / "f.tif").max() < 10_000
    assert np.array_equal(read_tiff(tmp_path / "filled_pixels/f.tif")[0], rim)
    assert kilnline(*words, -1) == 1


def test_a_masked_area_is_filled_from_its_surroundings(export, tmp_path):
    pixels, mask = write_site(tmp_path / "in", size=64), np.zeros((1, 64, 64), np.uint8)
    mask[:, 6::12, 6::12] = 1
    files = [tmp_path / "in" / f"{day}.tif" for day in DATES]
    options = ("--mask", write_tiff(tmp_path / "m.tif", mask), "--out", tmp_path / "f.tif")
    assert kilnline("reconstruct", export, *files, *options) == 0
    with rasterio.open(tmp_path / "f.tif") as output:
        filled, truth = (one[:, mask[0] == 1].T * 1.0 for one in (output.read(), pixels[0]))
    assert 0 < np.square(filled - truth).mean() < 0.8 * np.square(truth - truth.mean(0)).mean()


def test_a_date_that_is_all_cloud_is_filled_from_its_folder(export, tmp_path, capsys):
    write_site(tmp_path / "in", size=16)
    write_tiff(tmp_path / "in" / "masks" / f"{DATES[0]}.tif", np.ones((1, 16, 16), np.uint8))
    images = (tmp_path / "in" / f"{DATES[0]}.tif", tmp_path / "in")
    assert kilnline("reconstruct", export, *images, "--out", tmp_path / "f.tif") == 0
    assert capsys.readouterr().out.endswith("filled 256 pixels\n")


def test_what_cannot_be_filled_is_counted_and_masked(export, tmp_path, capsys):
    file = write_tiff(tmp_path / f"{DATES[0]}.tif", np.full((6, 8, 8), 7, np.int16))
    assert kilnline("reconstruct", export, file, "--nodata", 7, "--out", tmp_path / "f.tif") == 0
    assert "filled 0 pixels; left 64" in capsys.readouterr().out
    with rasterio.open(tmp_path / "f.tif") as output:
        assert not output.read_masks().any()
    assert (read_tiff(tmp_path / "filled_pixels/f.tif") == 2).all()


@pytest.mark.parametrize("command", ["embed", "reconstruct"])
def test_commands_refuse_bad_input_and_spare_the_originals(export, tmp_path, capsys, command):
    write_site(tmp_path / "in")
    four = write_tiff(tmp_path / "four.tif", np.ones((4, 8, 8), np.int16))
    before, good = content_hash(tmp_path), tmp_path / "in" / f"{DATES[1]}.tif"
    for model, image, out, message in [
        (export, four, "out", "four.tif: expected 6 bands but found 4"),
        (export, tmp_path / "none.tif", "out", "none.tif does not exist"),
        (tmp_path, good, "out", "is no export"),
        (export, good, good, "--out"),
        (export, tmp_path / "in", "in", "--out"),
    ]:
        assert kilnline(command, model, image, "--out", tmp_path / out) == 1
        assert message in capsys.readouterr().err
    assert content_hash(tmp_path) == before


def test_images_in_other_units_are_refused_unless_trusted(export, tmp_path, capsys):
    pixels = write_site(tmp_path / "in")[0]
    write_npz(tmp_path / "small.npz", pixels=np.full((10, 6, 2, 8, 8), 0.2))
    small = write_tiff(tmp_path / f"a/{DATES[0]}.tif", pixels / 10_000)
    raw = write_tiff(tmp_path / f"b/{DATES[0]}.tif", ((pixels + 2000) / 0.275).astype(np.uint16))
    for command, image, out in [
        *(("embed", image, "e.npz") for image in (small, raw, tmp_path / "small.npz")),
        ("embed", small, "e.tif"),
        ("reconstruct", small, "f.tif"),
    ]:
        assert kilnline(command, export, image, "--out", tmp_path / out) == 1
        assert "other units" in capsys.readouterr().err and not (tmp_path / out).exists()
    assert kilnline("embed", export, small, "--trust-units", "--out", tmp_path / "e.npz") == 0


@needs_shared
def test_the_sample_cases_of_units_and_longitudes(tmp_path, capsys):
    cases = SHARED / "cases"
    source = f"mae.source={cases / 'embed_other_units/images'}"
    project = Project(tmp_path / "project", *TINY, source, "mae.train.steps=2")
    project.run_here("mae", *STAGES[:-1])
    export = project.root / "data/mae/export"
    for command, name in (("reconstruct", "gap"), ("embed", "reflectance")):
        images = cases / "embed_other_units" / name
        assert kilnline(command, export, images, "--out", tmp_path / "out") == 1
        assert "other units" in capsys.readouterr().err
    found = []
    for name in ("images", "same_place_signed"):
        out = tmp_path / f"{name}.npz"
        assert kilnline("embed", export, cases / "longitude_0_360" / name, "--out", out) == 0
        found.append(np.load(out)["embeddings"])
    np.testing.assert_allclose(*found, atol=1e-5)


@pytest.mark.slow
def test_geotiffs_train_from_an_export_to_the_same_bytes_twice(export, tmp_path):
    write_site(tmp_path / "images" / "a")
    write_site(tmp_path / "images" / "b", east=600_000)
    changes = (f"mae.source={tmp_path / 'images'}", f"mae.model.checkpoint={export}")
    hashes = []
    for name in ("one", "two"):
        project = Project(tmp_path / name, *TINY, *changes, "mae.train={steps: 2, lr: 0.00001}")
        project.run_here("mae")
        hashes.append(content_hash(project.root / "data/mae"))
    assert hashes[0] == hashes[1]
    weights = [
        load_file(at / "model.safetensors") for at in (export, project.root / "data/mae/model")
    ]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    evaluation = read_evaluation(project.root / "data/mae/evaluation")
    assert "synthetic" not in evaluation.verdict
    assert [row[0] for row in evaluation.tables[1].rows] == ["a", "b"]


def test_other_bands_two_dates_a_patch_no_coordinates_and_normalised_loss(tmp_path, capsys):
    pixels = np.random.default_rng(0).integers(0, 255, (10, 4, 2, 8, 8), np.uint8)
    write_npz(tmp_path / "chips.npz", pixels=pixels)
    changes = ("patch_frames=2", "coordinates=[]", "norm_pix_loss=true")
    project = Project(tmp_path / "project", *TINY, *(f"mae.model.{one}" for one in changes))
    project.set(f"mae.source={tmp_path / 'chips.npz'}", "mae.data.channels=4", "mae.train.steps=2")
    project.run_here("mae")
    metrics, export = project.json("reports/mae/metrics.json"), project.root / "data/mae/export"
    assert metrics["without_coordinates"]["psnr"] == metrics["psnr"]
    image = write_tiff(tmp_path / f"{DATES[0]}.tif", pixels[0, :, 0])
    assert kilnline("embed", export, image, "--out", tmp_path / "e.npz") == 0
    assert kilnline("reconstruct", export, image, "--out", tmp_path / "f.tif") == 1
    assert "norm_pix_loss" in capsys.readouterr().err


@pytest.mark.slow
def test_two_sharded_processes_train_the_same_model_as_one(tmp_path):
    # Lion and Muon magnify rounding, and so does AdamW with a small epsilon.
    train = "{steps: 6, batch_size: 7, precision: float32, optimizer: adamw, epsilon: 0.001}"
    project = Project(tmp_path, *TINY, f"mae.train={train}", "mae.train.jitter=0.1")
    project.set("mae.model.refiner=8", "mae.train.loss=root")
    project.run_here("mae", *STAGES[:4])

    def weights():
        files = (tmp_path / "data/mae/model").glob("*.safetensors")
        return {file.name: load_file(file) for file in files}

    one = weights()
    shutil.rmtree(tmp_path / ".kilnline/checkpoints")
    project.set("runtime.processes=2", "runtime.device=cpu", "runtime.parallelism=fsdp")
    output = project.run(sys.executable, "-m", "tasks", "mae", "train").stdout
    assert "resuming" not in output
    assert len(one) == 2
    torch.testing.assert_close(weights(), one, atol=1e-5, rtol=0)


def test_a_hub_data_set_is_read_at_one_commit(tmp_path):
    (tmp_path / "hub").mkdir()
    write_npz(tmp_path / "hub/train.npz")
    project = Project(tmp_path / "project", *TINY, f"mae.source=hf://{NAME}")
    with serve_dataset(tmp_path / "hub") as hub:
        project.run(sys.executable, "-m", "tasks", "mae", "ingest", env=hub.environment)
    manifest = project.json("data/mae/dataset/dataset.json")
    assert COMMIT in manifest["description"]
    assert manifest["counts"] == {"train": {"train": 8}, "val": {"train": 2}}
