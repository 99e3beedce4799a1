"""Scenes from Earth Search, the Planetary Computer and the HLS archive: layouts, CRSs, offsets."""

import json

import numpy as np
import pytest
import rasterio

from kilnline.branches.mae.data.chips import Chips
from kilnline.core.errors import KilnlineError
from tests.imagery import ingested, stored_chips, write_tiff
from tests.test_mae_delivered import SENTINEL, images_of, read

FOREST = (280, 520, 330, 3100, 1400, 650)
DESERT = (1500, 2100, 2900, 3500, 4600, 4100)
ASSETS = ("blue", "green", "red", "nir08", "swir16", "swir22")
TEXTURE = np.random.default_rng(0).integers(-60, 60, (1, 32, 32))
CLEAR = np.full((1, 32, 32), 4, np.uint8)
PREVIEW = np.full((3, 4, 4), 90, np.uint8)


def write_bands(pattern, levels, added=0, names=SENTINEL, **options):
    """`pattern` is a path with {} for the layer's name."""
    for name, level in zip(names, levels, strict=True):
        file = pattern.with_name(pattern.name.format(name))
        write_tiff(file, (level + added + TEXTURE).astype(np.uint16), **options)
    write_tiff(pattern.with_name(pattern.name.format("SCL")), CLEAR, **options)


def write_item(folder, levels, added=0, names=SENTINEL, **properties):
    write_bands(folder / "{}.tif", levels, added, names)
    for name, layer in (("AOT", CLEAR), ("WVP", CLEAR), ("TCI", PREVIEW), ("L2A_PVI", PREVIEW)):
        write_tiff(folder / f"{name}.tif", layer)
    if properties:
        (folder / f"{folder.name}.json").write_text(json.dumps({"properties": properties}))


def write_loose(folder, day, levels, added=0, **options):
    write_bands(folder / f"T33UWP_{day}T095031_{{}}_10m.tif", levels, added, **options)


def write_safe(folder, day, levels, added):
    product = folder / f"S2B_MSIL2A_{day}T095031_N0510_R079_T33UWP_{day}T150000.SAFE"
    granule = product / f"GRANULE/L2A_T33UWP_A032451_{day}T095031"
    write_loose(granule / "IMG_DATA/R10m", day, levels, added)
    for name in ("MSK_DETFOO_B02", "MSK_DETFOO_B03", "MSK_CLDPRB_20m"):
        write_tiff(granule / f"QI_DATA/{name}.tif", CLEAR)
    for name in ("MSK_CLASSI_B00", f"T33UWP_{day}T095031_PVI"):
        write_tiff(granule / f"QI_DATA/{name}.tif", PREVIEW)


def levels_of(source, **reading):
    """By date, each band's level."""
    return [tuple(date) for date in (read(source, **reading)[0] - TEXTURE)[:, :, 0, 0].tolist()]


def test_every_providers_layout_gives_the_same_chips(tmp_path):
    for month in (4, 5):
        day = f"20230{month}02"
        item = f"S2B_33UWP_{day}_0_L2A"
        write_item(tmp_path / "items" / item, FOREST)
        write_item(tmp_path / f"bucket/2023/{month}" / item, FOREST)
        write_item(tmp_path / "assets" / item, FOREST, names=ASSETS)
        write_bands(tmp_path / f"flat/{item}_{{}}.tif", FOREST)
        write_item(tmp_path / f"collection-1/S2B_T33UWP_{day}T095031_L2A", FOREST, 1000)
        write_safe(tmp_path / f"planetary/2023/0{month}/02", day, FOREST, 1000)
    layouts = sorted(tmp_path.iterdir())
    for layout in layouts:
        assert levels_of(layout) == [FOREST] * 2
        assert {image.site for image in images_of(layout)} == {"T33UWP"}
        ingested(layout, layout.with_suffix(".out"))
    chips = [Chips(layout.with_suffix(".out"), "val")[0] for layout in layouts]
    assert len(chips) == 6 and all(np.array_equal(chip.pixels, chips[0].pixels) for chip in chips)


def test_an_items_other_layers_are_passed_over_in_a_renamed_folder(tmp_path):
    write_item(tmp_path / "field/2023-04-02", FOREST)
    assert levels_of(tmp_path) == [FOREST]


@pytest.mark.parametrize("write", [write_loose, write_safe])
def test_an_offset_that_was_removed_is_not_subtracted_again(tmp_path, capsys, write):
    write(tmp_path / "in", "20240411", FOREST, 0)
    assert levels_of(tmp_path / "in") == [FOREST]
    assert read(tmp_path / "in", channels=1, bands=["nir"])[0].mean() > 3000  # itself not dark
    ingested(tmp_path / "in", tmp_path / "out")
    assert "is off already" in capsys.readouterr().err


def test_an_offset_tag_counts_unless_the_pixels_deny_it(tmp_path):
    for day, added in (("20240411", 0), ("20240511", 1000)):
        write_loose(tmp_path, day, FOREST, added, scales=[1e-4], offsets=[-0.1])
    assert levels_of(tmp_path) == [FOREST, FOREST]


def test_slightly_negative_water_does_not_overrule_a_stated_offset(tmp_path):
    lake = (300, 250, 100, 20, -60, -60)  # a sixth of its infrared lies below -0.01
    write_safe(tmp_path / "stated", "20240411", lake, 1000)
    assert levels_of(tmp_path / "stated") == [lake]
    write_loose(tmp_path / "loose", "20240411", lake, 1000)
    with pytest.raises(KilnlineError, match=r"offset.*mae\.data\.sentinel_offset to 1000"):
        read(tmp_path / "loose")
    assert levels_of(tmp_path / "loose", sentinel_offset=1000) == [lake]


@pytest.mark.parametrize(
    ("levels", "added", "is_removed", "baseline"),
    [
        (DESERT, 0, True, "05.09"),
        (DESERT, 1000, False, "04.00"),
        (DESERT, 0, False, "03.01"),
        (FOREST, 0, False, "05.11"),  # the catalogue is known to be wrong about some items
    ],
)
def test_an_items_metadata_counts_unless_its_pixels_deny_it(
    tmp_path, levels, added, is_removed, baseline
):
    stated = {"earthsearch:boa_offset_applied": is_removed, "s2:processing_baseline": baseline}
    item = tmp_path / "S2A_3QXG_20220211_0_L2A"
    write_item(item, levels, added, **stated)
    assert levels_of(tmp_path) == [levels]
    (item / f"{item.name}.json").write_text("{")
    with pytest.raises(KilnlineError, match="json is damaged"):
        read(tmp_path)


def test_an_assumed_offset_is_announced(tmp_path, capsys):
    write_item(tmp_path / "item/S2B_33UWP_20230402_0_L2A", DESERT)
    write_loose(tmp_path / "loose", "20230402", DESERT, 1000)
    for name, note in (("item", "so they stay"), ("loose", "It is subtracted")):
        assert levels_of(tmp_path / name) == [DESERT]
        ingested(tmp_path / name, tmp_path / f"{name}.out")
        assert note in capsys.readouterr().err


def test_an_item_that_kept_its_offset_among_others_is_refused_until_that_is_said(tmp_path):
    write_item(tmp_path / "in/S2B_33UWP_20220202_0_L2A", FOREST, 1000)
    write_item(tmp_path / "in/S2B_33UWP_20220402_0_L2A", FOREST)
    with pytest.raises(KilnlineError, match=r"20220202.*still has.*sentinel_offset to 1000"):
        ingested(tmp_path / "in", tmp_path / "refused")
    ingested(tmp_path / "in", tmp_path / "out", sentinel_offset=1000)
    assert levels_of(tmp_path / "in", sentinel_offset=1000) == [FOREST] * 2


def test_the_date_decides_nothing_once_the_provider_is_seen_to_remove_the_offset(tmp_path):
    write_loose(tmp_path / "in/forest", "20240411", FOREST)
    write_loose(tmp_path / "in/sand", "20240411", DESERT, east=600_000)
    with pytest.raises(KilnlineError, match=r"sand.*took it off.*forest.*sentinel_offset"):
        ingested(tmp_path / "in", tmp_path / "refused")
    ingested(tmp_path / "in", tmp_path / "out", sentinel_offset=0)
    assert levels_of(tmp_path / "in", sentinel_offset=0) == [FOREST, DESERT]


def test_a_stated_offset_is_doubted_where_another_date_has_lost_its_own(tmp_path, capsys):
    wet = (800, 1400, 1900, 3000, 3500, 3000)
    dry = (1000, 1500, 2100, 3000, 3700, 3200)
    for name, added in (("removed", 0), ("kept", 1000)):
        write_safe(tmp_path / name, "20240411", wet, 0)
        write_safe(tmp_path / name, "20240811", dry, added)
    ingested(tmp_path / "kept", tmp_path / "kept.out")
    assert levels_of(tmp_path / "kept") == [wet, dry]
    with pytest.raises(KilnlineError, match=r"20240811.*has lost.*or to 0"):
        ingested(tmp_path / "removed", tmp_path / "refused")
    ingested(tmp_path / "removed", tmp_path / "out", sentinel_offset=0)
    assert levels_of(tmp_path / "removed", sentinel_offset=0) == [wet, dry]
    assert "since you gave 0" in capsys.readouterr().err


def test_the_same_ground_on_another_date_confirms_an_offset(tmp_path, capsys):
    write_loose(tmp_path / "in", "20210411", FOREST)
    write_loose(tmp_path / "in", "20230411", FOREST, 1000)
    ingested(tmp_path / "in", tmp_path / "out")
    assert levels_of(tmp_path / "in") == [FOREST] * 2 and not capsys.readouterr().err


UNNAMED_DATUM = "+proj=utm +zone=31 +ellps=WGS84 +units=m"


def relabel(files, crs, northing):
    for file in files:
        with rasterio.open(file, "r+") as raster:
            raster.crs = crs
            raster.transform = rasterio.Affine(10, 0, 500_000, 0, -10, northing)


@pytest.mark.parametrize("layout", ["HLS.S30.T31HES.{}T104421.v2.0.{{}}.tif", "{}/{{}}.tif", "own"])
@pytest.mark.parametrize(
    ("crs", "northing"),
    [(f"{UNNAMED_DATUM} +south", 5_600_000), (UNNAMED_DATUM, -4_400_000)],
    ids=["unnamed datum", "northern zone"],
)
def test_one_projection_under_two_definitions_is_one_grid(tmp_path, layout, crs, northing):
    for name in ("same", "mixed"):
        for day in ("2021122", "2023122"):
            if layout == "own":
                pixels = (np.array(FOREST)[:, None, None] + TEXTURE).astype(np.int16)
                write_tiff(tmp_path / name / f"{day}.tif", pixels, crs="EPSG:32731")
                write_tiff(tmp_path / name / f"masks/{day}.tif", 0 * CLEAR, crs="EPSG:32731")
            else:
                write_bands(tmp_path / name / layout.format(day), FOREST, crs="EPSG:32731")
    older = [file for file in tmp_path.glob("mixed/**/*.tif") if "2021122" in str(file)]
    relabel(older, crs, northing)
    for name in ("same", "mixed"):
        ingested(tmp_path / name, tmp_path / f"{name}.out")
    assert stored_chips(tmp_path / "mixed.out") == stored_chips(tmp_path / "same.out")
    (grid,) = json.loads((tmp_path / "mixed.out/dataset.json").read_text())["grids"].values()
    assert grid["crs"] == "EPSG:32731"


def test_the_same_coordinates_on_another_datum_are_other_ground(tmp_path):
    pixels = (np.array(FOREST)[:, None, None] + TEXTURE).astype(np.int16)
    write_tiff(tmp_path / "2021-01-01.tif", pixels)
    write_tiff(tmp_path / "2022-01-01.tif", pixels, crs="EPSG:23031")  # ED50 lies 200 m off
    with pytest.raises(KilnlineError, match="EPSG:23031"):
        read(tmp_path)
