"""From label rasters to a probe, and from a site's dates to maps that line up with them."""

import json
import shutil

import numpy as np
import pytest
import rasterio
from PIL import Image

from kilnline.branches.mae.data.chips import SPLITS, Chips
from kilnline.branches.mae.features import chip_features
from kilnline.branches.mae.inference import maps
from kilnline.branches.mae.inference.inputs import load_export
from kilnline.branches.mae.sources.grids import Grid
from kilnline.branches.mae.sources.labels import NO_LABEL, label_files, read_labels
from kilnline.core.errors import KilnlineError
from kilnline.scoring.evaluation import read_evaluation
from kilnline.scoring.tables import score_summary
from tests.imagery import DATES, TINY, kilnline, read_tiff, write_tiff
from tests.project import STAGES, Project

# Squares of 8 pixels, of two kinds of ground. Neither side is a multiple of the patch.
IS_FIELD = np.random.default_rng(0).random((6, 5)).repeat(8, 0).repeat(8, 1)[:42, :33] < 0.4
SITES = {"north": (500_000, (0, 300)), "south": (600_000, (7, 2))}  # east, and the two codes


def write_images(folder, east=500_000):
    rng = np.random.default_rng(east)
    for at, day in enumerate(DATES):
        ground = np.where(IS_FIELD, np.arange(6)[:, None, None] * 500 + 900, 600 + 100 * at)
        pixels = rng.normal(ground, 40).astype(np.int16)
        pixels[:, :4, :4] = -9999
        write_tiff(folder / f"{day}.tif", pixels, east=east, nodata=-9999)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("maps")
    for site, (east, codes) in SITES.items():
        write_images(root / "images" / site, east)
        labels = np.array(codes, np.uint16)[IS_FIELD[None] * 1]
        write_tiff(root / f"labels/{site}.tif", labels, east=east, nodata=65535)
    changes = ("source=images", "evaluate.labels=labels", "model.refiner=8", "train.steps=4")
    project = Project(root, *TINY, *(f"mae.{one}" for one in changes))
    project.set("mae.evaluate.masks=2")  # as `score` has
    project.run_here("mae", *STAGES[:-1])
    return project


@pytest.fixture(scope="module")
def export(project):
    return project.root / "data/mae/export"


@pytest.mark.slow
def test_the_probe_is_scored_on_held_out_ground_beside_three_baselines(project):
    scores = project.json("reports/mae/metrics.json")["land_cover"]
    training, held_out = (Chips(project.root / "data/mae/tokens", split) for split in SPLITS)

    def fields(chips, site):
        own = [(chip.corner, chip.usable.any(0)) for chip in chips if chip.site == site]
        return np.concatenate([IS_FIELD[y : y + 16, x : x + 16][seen] for (y, x), seen in own])

    hits = [fields(held_out, site) == fields(training, site).mean().round() for site in SITES]
    assert scores["places"] == len(held_out)
    for own in (scores["few"], scores["many"]):
        assert own["raw_bands"]["mean_iou"] == 1
        assert own["commonest_class"]["accuracy"] == pytest.approx(np.concatenate(hits).mean())
        assert own["model"]["accuracy_low"] <= own["model"]["accuracy"] > 0.85
        assert own["lead"]["mean_iou"] == pytest.approx(own["model"]["mean_iou"] - 1)
    by_count = {site["places"]: site["many"]["model"] for site in scores["sites"].values()}
    assert by_count[1]["accuracy_low"] is None and by_count[2]["accuracy_low"] is not None
    folder = project.root / "data/mae/evaluation"
    files = [picture.file for picture in read_evaluation(folder).pictures]
    assert files[-2:] == ["clouds.png", "land-cover.png"]
    assert all(np.std(Image.open(folder / file)) > 10 for file in files)


def test_every_table_has_an_untrained_model_and_the_summary_and_card_open_with_both_scores(
    project, export
):
    evaluation, metrics = read_evaluation(export), project.json("reports/mae/metrics.json")
    assert len(evaluation.tables) > 4
    for table in evaluation.tables:
        cells = [*table.columns, *(cell for row in table.rows for cell in row)]
        assert any(str(cell).startswith("untrained") for cell in cells), table.title
    decimals = evaluation.headline.decimals
    alone = metrics["without_refiner"]["masked_patch_mse"]
    opening = f"is {alone:.{decimals}f} for the autoencoder alone, and {evaluation.headline.text}"
    for text in (score_summary("mae", evaluation), (export / "README.md").read_text()):
        assert opening in text and "the refiner's blending" in text
    best = metrics[metrics["best_baseline"]]["masked_patch_mse"]
    assert metrics["without_refiner"]["ratio_to_best_baseline"] == pytest.approx(alone / best)


@pytest.mark.parametrize("site", SITES)
def test_a_land_cover_map_has_the_images_grid_and_its_sites_codes(project, export, tmp_path, site):
    images, out = project.root / "images" / site, tmp_path / "map.tif"
    assert kilnline("classify", export, images, "--out", out) == 0
    with rasterio.open(out) as found, rasterio.open(images / f"{DATES[0]}.tif") as source:
        assert (found.crs, found.transform, found.shape) == (
            source.crs,
            source.transform,
            source.shape,
        )
        codes = found.read(1, masked=True)
    assert codes.mask[:4, :4].all() and codes.mask.sum() == 16
    truth = np.array(SITES[site][1])[IS_FIELD * 1]
    shifts = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1)]
    right = {shift: (codes == np.roll(truth, shift, (0, 1))).mean() for shift in shifts}
    assert max(right, key=right.get) == (0, 0) and right[0, 0] > 0.9


def test_a_feature_map_has_a_cell_for_each_patch_whatever_the_blocks(
    project, export, tmp_path, monkeypatch
):
    images = project.root / "images/north"
    wide = [read_tiff(images / f"{day}.tif").repeat(3, 2) for day in DATES]
    for day, pixels in zip(DATES, wide, strict=True):
        write_tiff(tmp_path / f"in/{day}.tif", pixels, nodata=-9999)
    areas, read_area = [], maps.read_area
    monkeypatch.setattr(maps, "_BLOCK_CELLS", 16)
    monkeypatch.setattr(
        maps, "read_area", lambda image, area: areas.append(area) or read_area(image, area)
    )
    assert kilnline("embed", export, tmp_path / "in", "--out", tmp_path / "e.tif") == 0
    assert max(area.width for area in areas) < 70
    with rasterio.open(tmp_path / "e.tif") as found:
        assert found.transform == rasterio.Affine(40, 0, 500_000, 0, -40, 5_600_000)
        assert found.crs == "EPSG:32631" and np.isnan(found.nodata)
        features = found.read()
    model, bands = load_export(export)
    chip, usable = Chips(project.root / "data/mae/tokens", "train")[0], np.array(wide)[:, 0] > 0
    whole = chip._replace(pixels=bands.standardise(np.array(wide), usable), usable=usable)
    assert features.shape == (32, 11, 25) and np.isnan(features[0]).sum() == 3
    np.testing.assert_allclose(features, chip_features(model, whole), atol=0.01)


def test_maps_refuse_what_they_cannot_draw(project, export, tmp_path, capsys):
    shutil.copytree(project.root / "images/south", elsewhere := tmp_path / "elsewhere")
    bare = shutil.copytree(export, tmp_path / "bare", ignore=shutil.ignore_patterns("probes.json"))
    out, first = tmp_path / "map.tif", elsewhere / f"{DATES[0]}.tif"
    for words, message in [
        (("embed", export, project.root / "images", "--out", out), "a map shows one site"),
        (("embed", export, elsewhere, "--out", first), "overwrite the input"),
        (("classify", export, elsewhere, "--out", out), "--probe: north, south"),
        (("classify", export, elsewhere, "--out", tmp_path / "map.png"), "name a .tif"),
        (("classify", bare, elsewhere, "--out", out), "mae.evaluate.labels"),
    ]:
        assert kilnline(*words) == 1 and message in capsys.readouterr().err
    assert not out.exists()
    assert kilnline("classify", export, elsewhere, "--probe", "South", "--out", out) == 0


def test_score_repeats_the_pipelines_scores_without_training(project, export, capsys):
    images, labels = project.root / "images", project.root / "labels"
    assert kilnline("score", export, images, "--labels", labels, "--json") == 0
    found, stored = json.loads(capsys.readouterr().out), project.json("reports/mae/metrics.json")
    assert found["masked_patch_mse"] == pytest.approx(stored["masked_patch_mse"], rel=1e-4)
    assert found["land_cover"]["many"]["model"] == pytest.approx(
        stored["land_cover"]["many"]["model"], abs=1e-3
    )
    for words, message in [
        ((images, "--data", "frames=3"), "this model has 2"),
        ((images, "--labels", "nowhere"), "nowhere does not exist"),
        ((export, images), "one at a time"),
    ]:
        assert kilnline("score", export, *words) == 1 and message in capsys.readouterr().err


def test_labels_are_warped_to_the_sites_grid_and_checked(project, tmp_path, capsys):
    with rasterio.open(project.root / "labels/north.tif") as raster:
        grid = Grid.of(raster)
    coarse = np.array([[[1, 0], [2, 3]]], np.uint8)
    file = write_tiff(tmp_path / "North.TIF", coarse, east=500_020, metres=20)
    (codes,) = read_labels(file, grid, [grid.area])
    assert codes[:4:2, :6:2].tolist() == [[NO_LABEL, 1, NO_LABEL], [NO_LABEL, 2, 3]]
    assert (codes != NO_LABEL).sum() == 12
    write_tiff(tmp_path / "west.tif", coarse + 0.5)
    assert label_files(tmp_path, ["north", "south"]) == {"north": file}
    warned = capsys.readouterr().err
    assert "west.tif" in warned and "south.tif" in warned
    with pytest.raises(KilnlineError, match=r"west\.tif holds 1\.5"):
        read_labels(tmp_path / "west.tif", grid, [grid.area])
