"""Images as agencies and users deliver them: products, units, nodata, masks and layouts."""

import json
from datetime import date

import numpy as np
import pytest
import rasterio

from kilnline.branches.mae.data.chips import SPLITS, Chips
from kilnline.branches.mae.data.settings import DataSettings
from kilnline.branches.mae.data.units import PRITHVI_BANDS
from kilnline.branches.mae.sources.acquisitions import find_acquisitions
from kilnline.branches.mae.sources.channels import Reading
from kilnline.branches.mae.sources.dates import date_in_name
from kilnline.branches.mae.sources.images import open_images, read_area
from kilnline.branches.mae.sources.synthetic import landscape
from kilnline.config.schema import build
from kilnline.core.errors import KilnlineError
from tests.imagery import DATES, ingested, write_npz, write_tiff
from tests.project import SHARED, needs_shared

GROUND = landscape(1, 1, 3, 32).pixels.clip(1)  # (dates, bands, height, width)
SENTINEL = ("B02", "B03", "B04", "B8A", "B11", "B12")


def images_of(source, channels=6, **reading):
    return open_images(find_acquisitions(source), Reading(channels, **reading))


def read(source, **reading):
    """Pixels and usable, by date."""
    found = [read_area(image, image.grid.area) for image in images_of(source, **reading)]
    return tuple(map(np.stack, zip(*found, strict=True)))


def flags(values, dtype, side=32):
    """The first row starts with these values, and the first of them fills the rest."""
    layer = np.full((1, side, side), values[0], dtype)
    layer[0, 0, : len(values)] = values
    return layer


def test_hls_from_both_sensors_is_one_site_with_fmask_as_its_mask(tmp_path):
    sensors = {"S30": SENTINEL, "L30": ("B02", "B03", "B04", "B05", "B06", "B07")}
    # Low aerosol, cloud, beside cloud, shadow, snow, water, high aerosol, fill.
    quality = flags([64, 66, 68, 72, 80, 96, 192, 255], np.uint8)
    for at, (sensor, names) in enumerate(sensors.items()):
        scene = f"HLS.{sensor}.T31UES.202000{at + 1}T104421.v2.0"
        layers = dict.fromkeys(("B01", "B05", "B09", "SZA"), np.full((32, 32), 7, np.int16))
        layers |= dict(zip(names, GROUND[at].copy(), strict=True)) | {"Fmask": quality[0]}
        layers["B03"][5, 5] = -9999  # not declared
        for name, layer in layers.items():
            write_tiff(tmp_path / "in" / scene / f"{scene}.{name}.tif", layer[None])
    pixels, usable = read(tmp_path / "in")
    assert usable[:, 0, :8].tolist() == [[1, 0, 0, 0, 1, 1, 1, 0]] * 2
    assert not usable[:, 5, 5].any() and (~usable).sum() == 10
    assert np.array_equal(pixels * usable[:, None], GROUND[:2] * usable[:, None])
    ingested(tmp_path / "in", tmp_path / "out")
    manifest = json.loads((tmp_path / "out/dataset.json").read_text())
    assert manifest["band_names"] == [*PRITHVI_BANDS] and [*manifest["grids"]] == ["T31UES"]
    for bands in (["red", "coastal"], ["b4", "B01"], [4, 1]):
        chosen = read(tmp_path / "in", channels=2, bands=bands)[0]
        assert np.array_equal(chosen[:, 0], GROUND[:2, 2]) and (chosen[:, 1] == 7).all()
    with pytest.raises(KilnlineError, match=r"rededge1.*nir_narrow"):
        ingested(tmp_path / "in", tmp_path / "mixed", channels=1, bands=("B05",))
    next(tmp_path.rglob("*B8A.tif")).unlink()
    with pytest.raises(KilnlineError, match="has no band nir_narrow"):
        read(tmp_path / "in")


def write_sentinel(folder, day, added, suffix=".jp2", nested=True):
    """Returns the reflectance x 10000 that it holds, at 10 m."""
    coarse = GROUND[0, :, ::2, ::2]
    for at, name in enumerate((*SENTINEL, "SCL")):
        layers = {20: flags([4, *range(12)], np.uint8, 16) if at == 6 else coarse[at, None] + added}
        layers |= {10: GROUND[0, at, None] + added} if at < 3 else {}
        for metres, layer in layers.items():
            file = (
                folder / (f"R{metres}m" * nested) / f"T31UES_{day}T104421_{name}_{metres}m{suffix}"
            )
            write_tiff(file, layer.astype(np.uint16), metres=metres)
    return np.concatenate([GROUND[0, :3], coarse[3:].repeat(2, 1).repeat(2, 2)])


def test_sentinel_2_products_of_both_baselines_agree(tmp_path):
    for day, baseline, added in (("20190104", "0211", 0), ("20190213", "0500", 1000)):
        safe = (
            tmp_path / "farm" / f"S2A_MSIL2A_{day}T104421_N{baseline}_R008_T31UES_20230101T1.SAFE"
        )
        granule = safe / f"GRANULE/L2A_T31UES_A018463_{day}T104424"
        expected = write_sentinel(granule / "IMG_DATA", day, added)
        for name in ("MSK_DETFOO_B02", "MSK_DETFOO_B03", f"T31UES_{day}T104421_PVI"):
            write_tiff(granule / f"QI_DATA/{name}.jp2", np.ones((1, 8, 8), np.uint8))
    pixels, usable = read(tmp_path)
    assert [(one.site, one.day.month) for one in images_of(tmp_path)] == [("farm", 1), ("farm", 2)]
    clear_classes = [code for code in range(12) if usable[0, 1, 2 * code + 3]]
    assert clear_classes == [2, 4, 5, 6, 7, 11] and (~usable).sum() == 2 * 6 * 4
    assert np.array_equal(pixels * usable[:, None], expected * usable[:, None])
    # The metadata beats the name, band by band.
    offsets = "".join(
        f'<BOA_ADD_OFFSET band_id="{at}">-{1000 - at}</BOA_ADD_OFFSET>' for at in range(13)
    )
    metadata = f"<a><BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>{offsets}</a>"
    (safe / "MTD_MSIL2A.xml").write_text(metadata)
    assert (read(tmp_path)[0] - pixels)[1, :, 9, 9].tolist() == [1, 2, 3, 8, 11, 12]


@pytest.mark.parametrize(
    ("day", "added"), [("20230601", 1000), ("20190104", 0), ("20190104", 1000)]
)
def test_loose_sentinel_2_files_are_read_only_where_their_offset_is_sure(tmp_path, day, added):
    expected = write_sentinel(tmp_path, day, added, ".tif", nested=False)
    if day < "2022" and added:
        with pytest.raises(KilnlineError, match=r"MTD_MSIL2A\.xml"):
            read(tmp_path)
    else:
        assert np.array_equal(read(tmp_path)[0][0, :, 2:], expected[:, 2:])


def test_sentinel_2_names_without_a_resolution_lose_their_offset_too(tmp_path):
    for name, band in zip(SENTINEL, GROUND[0], strict=True):
        write_tiff(tmp_path / f"T31UES_20230601T104421_{name}.tif", band[None] + 1000)
    assert np.array_equal(read(tmp_path)[0], GROUND[:1])


def test_landsat_scenes_are_scaled_and_put_on_a_grid_that_covers_them_all(tmp_path):
    sensors = {"LE07": (1, 2, 3, 4, 5, 7), "LC08": (2, 3, 4, 5, 6, 7)}
    # Clear, fill, beside cloud, cirrus, cloud, shadow, snow, water.
    quality = flags([21824, 1, 21826, 54596, 22280, 23888, 30048, 21952], np.uint16)
    for at, (sensor, numbers) in enumerate(sensors.items()):
        scene = f"{sensor}_L2SP_199025_2018080{at + 1}_20200831_02_T1"
        stored = ((GROUND[at] / 10_000 + 0.2) / 2.75e-5).round().astype(np.uint16)
        layers = {f"SR_B{number}": band for number, band in zip(numbers, stored, strict=True)}
        layers |= dict.fromkeys(("ST_B10", "QA_RADSAT", "SR_QA_AEROSOL", "QA_PIXEL"), quality[0])
        for name, layer in layers.items():
            write_tiff(
                tmp_path / f"{scene}_{name}.TIF", layer[None], east=500_000 + 90 * at, metres=30
            )
    pixels, usable = read(tmp_path)
    assert (
        usable.shape == (2, 32, 35) and not usable[0, :, 32:].any() and not usable[1, :, :3].any()
    )
    assert usable[1, 0, 3:11].tolist() == [1, 0, 0, 0, 0, 0, 1, 1]
    np.testing.assert_allclose(pixels[0, :, 1:, :32], GROUND[0, :, 1:], atol=0.15)
    np.testing.assert_allclose(pixels[1, :, 1:, 3:], GROUND[1, :, 1:], atol=0.15)
    assert [one.scene for one in find_acquisitions(next(tmp_path.glob("LC08*B4.TIF")))] == [
        find_acquisitions(tmp_path)[1].scene
    ]


def test_other_files_a_band_are_stacked_in_the_order_of_their_numbers(tmp_path):
    for name, band in zip(SENTINEL, GROUND[0], strict=True):
        write_tiff(tmp_path / DATES[0] / f"{name}.tif", band[None])
    write_tiff(tmp_path / DATES[0] / "SCL.tif", flags([4, 9], np.uint8))
    for plot in ("B1", "B2"):  # whole images, whatever their names
        write_tiff(tmp_path / "plots" / f"{DATES[1]}_{plot}.tif", GROUND[1])
    pixels, usable = read(tmp_path)
    assert np.array_equal(pixels, GROUND[[0, 1, 1]]) and (~usable).sum() == 1


def test_scale_and_offset_tags_give_the_same_pixels(tmp_path):
    for day, added in zip(DATES, (0, 1000), strict=False):
        tags = {"scales": [np.float32(1e-4)] * 6, "offsets": [-added / 10_000] * 6}
        write_tiff(tmp_path / f"{day}.tif", GROUND[0] + added, **tags)
    assert np.array_equal(read(tmp_path)[0], GROUND[[0, 0]])
    assert np.array_equal(read(tmp_path, applies_tags=False)[0][1], GROUND[0] + 1000)


@pytest.mark.parametrize(
    ("first", "second", "tags"),
    [
        (GROUND[0], GROUND[1] / 10_000, {}),
        (GROUND[0] / 1, GROUND[1] / 100, {}),
        (GROUND[0], ((GROUND[1] + 2000) / 0.275).astype(np.uint16), {}),
        (GROUND[0], GROUND[1], {"units": ["K"] * 6}),
    ],
)
def test_mixed_units_are_refused(tmp_path, first, second, tags):
    write_tiff(tmp_path / f"in/a/{DATES[0]}.tif", first, units=["1"] * 6)
    write_tiff(tmp_path / f"in/b/{DATES[1]}.tif", second, east=600_000, **tags)
    with pytest.raises(KilnlineError, match=f"{DATES[1]}.* units"):
        ingested(tmp_path / "in", tmp_path / "out")


def test_named_bands_in_another_order_are_refused_until_chosen_by_name(tmp_path):
    names = ("Blue", "Green", "Red", "NIR_NARROW", "SWIR_1", "SWIR_2")
    write_tiff(tmp_path / f"in/{DATES[0]}.tif", GROUND[0], descriptions=names)
    write_tiff(tmp_path / f"in/{DATES[1]}.tif", GROUND[1, ::-1], descriptions=names[::-1])
    with pytest.raises(KilnlineError, match=r"blue, green.*swir2, swir1.*mae\.data\.bands"):
        ingested(tmp_path / "in", tmp_path / "out")
    assert np.array_equal(read(tmp_path / "in", bands=PRITHVI_BANDS)[0], GROUND[:2])
    assert np.array_equal(read(tmp_path / "in", trained_names=PRITHVI_BANDS)[0], GROUND[:2])


def test_declared_nodata_is_unusable_beside_a_mask_band(tmp_path):
    pixels = GROUND[0].copy()
    pixels[2, 0] = -9999
    with rasterio.open(write_tiff(tmp_path / "a.tif", pixels, nodata=-9999), "r+") as raster:
        raster.write_mask(np.arange(32)[:, None].repeat(32, 1) != 5)
    assert np.flatnonzero(~read(tmp_path)[1][0].any(1)).tolist() == [0, 5]


def test_an_alpha_band_is_a_channel_or_a_mask_but_never_both(tmp_path):
    pixels = np.full((4, 8, 8), 90, np.uint8)
    pixels[3, 0] = 0
    write_tiff(tmp_path / "a.tif", pixels)  # GDAL calls the fourth of four bytes alpha
    assert read(tmp_path, channels=4)[1].all()
    assert read(tmp_path, channels=3)[1].sum() == 56


@pytest.mark.parametrize(
    ("dtype", "fill", "typed"),
    [
        (np.int16, -9999, "-9999"),
        (np.float32, np.finfo(np.float32).min, "-3.4028235e+38"),
        (np.uint16, 65535, "65535"),
        (np.uint16, 0, "0"),
    ],
)
def test_an_undeclared_fill_stops_the_run_and_its_advice_works(tmp_path, dtype, fill, typed):
    pixels = GROUND[0].astype(dtype)
    pixels[:, :2] = fill
    write_tiff(tmp_path / f"in/{DATES[0]}.tif", pixels)
    with pytest.raises(KilnlineError) as refusal:
        ingested(tmp_path / "in", tmp_path / "out")
    assert f"Set mae.data.nodata: {typed}," in str(refusal.value)
    for value in (float(typed), float(f"{float(typed):.5e}")):
        nodata = build(DataSettings, {"nodata": value}, "mae.data").nodata
        assert read(tmp_path / "in", nodata=nodata)[1].sum() == 30 * 32


def test_an_npz_has_its_fills_and_longitudes_seen_to(tmp_path):
    arrays = write_npz(tmp_path / "a.npz", location_coords=[(at, 266.7) for at in range(10)])
    ingested(tmp_path / "a.npz", tmp_path / "out")
    assert Chips(tmp_path / "out", "val")[0].location[1] == pytest.approx(-93.3)
    arrays["pixels"][3, 2, 1, 0, 0] = -9999
    write_npz(tmp_path / "a.npz", **arrays)
    with pytest.raises(KilnlineError, match="nodata: -9999"):
        ingested(tmp_path / "a.npz", tmp_path / "again")


@pytest.mark.parametrize(
    ("image", "mask", "cloud"),
    [
        ("s/{}_merged.tif", "s/{}.mask.tif", 1),
        ("s/S2_{}.tif", "s/masks/cloud_{}.tif", 1),
        ("images/s/{}.tif", "masks/s/{}.tif", 1),
        ("s/{}/image.tif", "s/{}/cloudmask.tif", 1),
        ("s/{}.tif", "s/{}_Fmask.tif", 2),
        ("s/{}.tif", "s/{}_SCL.tif", 1),  # turned into 0 and 1 by its user
    ],
)
def test_masks_are_matched_by_name_or_date(tmp_path, image, mask, cloud):
    for at, day in enumerate(DATES):
        write_tiff(tmp_path / image.format(day), GROUND[at])
        write_tiff(tmp_path / mask.format(day), flags([0, *[cloud] * (at + 1)], np.uint8))
    assert (~read(tmp_path)[1]).sum((1, 2)).tolist() == [1, 2, 3]
    assert len({one.site for one in images_of(tmp_path)}) == 1


def test_masks_that_match_nothing_are_named(tmp_path, capsys):
    write_tiff(tmp_path / f"{DATES[0]}.tif", GROUND[0])
    write_tiff(tmp_path / f"masks/{DATES[1]}.tif", flags([0], np.uint8))
    with pytest.raises(KilnlineError, match=f"match no image.*{DATES[1]}.*{DATES[0]}.tif has no"):
        find_acquisitions(tmp_path)
    write_tiff(tmp_path / f"masks/{DATES[0]}.tif", flags([0], np.uint8))
    assert len(find_acquisitions(tmp_path)) == 1 and DATES[1] in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        "tile_2018123_2019-01-04",
        "2018123_20190104",
        "plot20010203_2019-01-04",
        "plot20010203_20190104T104421",
        "LC81990252019004LGN00",
        "2019/01/04",
    ],
)
def test_a_full_date_beats_a_number_that_looks_like_one(name):
    assert date_in_name(name) == date(2019, 1, 4)


def test_several_places_in_a_folder_become_sites(tmp_path):
    for number in range(3):
        for day in DATES[:2]:
            name, east = f"chip_{number}_{day}", 500_000 + 320 * number
            write_tiff(tmp_path / f"{name}_merged.tif", GROUND[0], east=east)
            write_tiff(
                tmp_path / f"{name}.mask.tif", flags([0, *[1] * number], np.uint8), east=east
            )
    assert [one.site for one in images_of(tmp_path)] == [
        f"images/chip_{at}_merged" for at in range(3)
    ] * 2
    assert (~read(tmp_path)[1]).sum((1, 2)).tolist() == [0, 1, 2] * 2


def test_dates_stacked_as_bands(tmp_path, capsys):
    file, stack = tmp_path / f"in/chip_{DATES[0]}.tif", np.concatenate(GROUND)
    write_tiff(file, stack, descriptions=[f"{day}_{name}" for day in DATES for name in SENTINEL])
    assert [str(one.day) for one in images_of(file)] == [*DATES]
    assert np.array_equal(read(file, channels=1, bands=["B04"])[0], GROUND[:, 2:3])
    write_tiff(file, stack)
    assert np.array_equal(read(file)[0], GROUND) and "stacks of dates" in capsys.readouterr().err
    assert [one.day and str(one.day) for one in images_of(file)] == [DATES[0], None, None]
    # Twelve bands may as well be one date of Sentinel-2.
    write_tiff(file, stack[:12])
    with pytest.raises(KilnlineError, match=r"found 12.*data\.bands.*data\.bands_per_date"):
        read(file)
    assert np.array_equal(read(file, bands_per_date=6)[0], GROUND[:2])
    assert np.array_equal(read(file, channels=2, bands=[9, 1])[0][0], stack[[8, 0]])


@pytest.mark.parametrize(
    ("crs", "east"),
    [("EPSG:32631", 1e12), ("EPSG:4326", 5), ("IAU_2015:49910", 0), ("EPSG:4978", 0)],
)
def test_a_place_that_cannot_be_worked_out_is_named(tmp_path, crs, east):
    write_tiff(tmp_path / f"in/{DATES[0]}.tif", GROUND[0], crs=crs, east=east)
    with pytest.raises(KilnlineError, match=f"{DATES[0]}.tif has no CRS that gives latitude"):
        ingested(tmp_path / "in", tmp_path / "out")


def ingested_case(name, folder, **settings):
    ingested(SHARED / "cases" / name, folder, image_size=16, **settings)
    chips = [chip for split in SPLITS for chip in Chips(folder, split)]
    first_band = np.concatenate([chip.pixels[:, 0][chip.usable] for chip in chips]).astype(float)
    return {
        "mean": first_band.mean(),
        "deviation": first_band.std(),
        "dates": max(len(chip.time) for chip in chips),
        "sites": len({chip.site for chip in chips}),
        "longitude": chips[0].location[1],
        "all_clear": first_band.size == 4 * 64 * 64,
    }


@needs_shared
@pytest.mark.parametrize(
    ("name", "settings", "right"),
    [
        ("nodata_with_mask_band/images", {}, {"mean": 656}),
        ("undeclared_fill/images", {}, "data.nodata: -9999"),
        ("undeclared_fill/float_images", {}, "data.nodata: -3.4028235e"),
        ("undeclared_fill/float_images", {"nodata": -3.4028235e38}, {"mean": 656}),
        ("mixed_scale_offset/images", {}, {"deviation": 131}),
        ("mixed_scale_offset/mixed_units", {}, "units differ"),
        ("one_file_per_band/images", {}, {"dates": 4, "mean": 656}),
        ("unmatched_masks/images", {}, {"all_clear": False}),
        ("unmatched_masks/dot_mask", {}, {"dates": 4}),
        ("nir_as_alpha/images", {"channels": 4}, {"all_clear": True}),
        ("longitude_0_360/images", {}, {"longitude": -93.3}),
        ("other_layouts/images", {}, {"dates": 3}),
        ("other_layouts/thirteen_bands", {}, "mae.data.bands"),
        ("other_layouts/thirteen_bands", {"bands": (2, 3, 4, 9, 12, 13)}, {"dates": 1}),
        ("other_layouts/flat_chips", {}, {"sites": 2}),
        ("other_layouts/date_in_folder", {}, {"dates": 1}),
        ("other_layouts/old_landsat", {}, {"dates": 1}),
    ],
)
def test_the_sample_cases(tmp_path, name, settings, right):
    if isinstance(right, str):
        with pytest.raises(KilnlineError, match=right):
            ingested_case(name, tmp_path / "out", **settings)
    else:
        found = ingested_case(name, tmp_path / "out", **settings)
        assert {key: found[key] for key in right} == pytest.approx(right, rel=0.01)
