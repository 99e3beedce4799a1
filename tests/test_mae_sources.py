import json
import shutil
from datetime import date

import numpy as np
import pytest

from kilnline.branches.mae.data.bands import fit_bands, write_standardised
from kilnline.branches.mae.data.chips import SPLITS, Chips
from kilnline.branches.mae.data.settings import TokenizerSettings
from kilnline.branches.mae.sources import geotiff
from kilnline.branches.mae.sources.acquisitions import find_acquisitions
from kilnline.branches.mae.sources.dates import date_in_name, read_dates
from kilnline.branches.mae.sources.synthetic import landscape
from kilnline.branches.mae.windows import Windows
from kilnline.core.errors import KilnlineError
from tests.imagery import DATES, NODATA, ingested, stored_chips, write_npz, write_site, write_tiff
from tests.project import SHARED, needs_shared


def all_chips(folder):
    return [chip for split in SPLITS for chip in Chips(folder, split)]


@pytest.fixture
def images(tmp_path):
    write_site(tmp_path / "my imagés" / "a")
    return tmp_path / "my imagés"


def test_landscapes_are_seeded_and_green_in_their_own_summer():
    chips = [landscape(0, number, 8, 8) for number in range(150)]
    assert np.array_equal(chips[5].pixels, landscape(0, 5, 8, 8).pixels)
    assert not np.array_equal(chips[5].pixels, landscape(1, 5, 8, 8).pixels)

    def july_minus_january(south, north):
        own = [chip for chip in chips if south < chip.location[0] < north]
        red, infrared = np.concatenate([chip.pixels[:, 2:4].mean((2, 3)) for chip in own]).T
        day = np.concatenate([chip.time[:, 1] for chip in own])
        green, summer = (infrared - red) / (infrared + red), np.abs(day - 200) < 90
        return green[summer].mean() - green[~summer].mean()

    assert july_minus_january(30, 50) > 0.15 and july_minus_january(-50, -30) < -0.15
    assert abs(july_minus_january(-8, 8)) < 0.08


def test_chips_hold_the_files_pixels_dates_and_place(tmp_path, monkeypatch):
    pixels = write_site(tmp_path / "in" / "a", size=44)
    (tmp_path / "in" / "a" / f"._{DATES[0]}.tif").write_bytes(b"clutter")
    ingested(tmp_path / "in", tmp_path / "out")
    chips = sorted(all_chips(tmp_path / "out"), key=lambda one: -one.location @ [1000, -1])
    assert len(chips) == 9
    assert chips[0].time.tolist() == [[2020, 65], [2020, 105], [2020, 145]]
    assert chips[0].location == pytest.approx([50.5512, 3.0011], abs=2e-4)
    usable = (pixels != NODATA).all(1) & (pixels[:, 0] != 20_000)
    for name, expected in (("usable", usable), ("pixels", pixels * usable[:, None])):
        rows = [[getattr(chip, name) for chip in chips[at : at + 3]] for at in (0, 3, 6)]
        assert np.array_equal(np.block(rows), expected)
    monkeypatch.setattr(geotiff, "_BLOCK_BYTES", 1)
    ingested(tmp_path / "in", tmp_path / "by chip")
    assert stored_chips(tmp_path / "by chip") == stored_chips(tmp_path / "out")


def test_windows_cover_every_pixel_and_date(tmp_path):
    write_site(tmp_path / "in", size=44)
    ingested(tmp_path / "in", tmp_path / "out", frames=3)
    windows = Windows(Chips(tmp_path / "out", "train"))
    total = sum(windows.fixed(at).pixels.sum() for at in range(len(windows)))
    assert total == sum(chip.pixels.sum() for chip in windows.chips)


def test_band_statistics_use_only_clear_training_pixels(images, tmp_path):
    ingested(images, tmp_path / "out", seed=1)
    chips = Chips(tmp_path / "out", "train")
    assert not all(chip.usable.all() for chip in chips)
    values = np.concatenate([np.moveaxis(chip.pixels, 1, -1)[chip.usable] for chip in chips])
    assert values.min() >= 0 and values.max() <= 10_000
    bands = fit_bands(chips, TokenizerSettings())
    assert bands.mean == pytest.approx(values.mean(0)) and bands.std == pytest.approx(values.std(0))
    given = fit_bands(chips, TokenizerSettings((1.0,) * 6, (1e-3,) * 6))
    assert (given.mean, given.training_mean) == ([1.0] * 6, bands.mean)
    with pytest.raises(KilnlineError, match="standard deviations"):
        write_standardised(tmp_path / "out", given, tmp_path)


def test_ground_that_two_sites_share_is_never_on_both_sides(tmp_path):
    write_site(tmp_path / "in" / "a", size=64)
    write_site(tmp_path / "in" / "b", size=64, east=500_080)
    found = ingested(tmp_path / "in", tmp_path / "out")
    assert found["left_out"]["chips that overlap a validation chip"] > 0
    train, val = ([one.location for one in Chips(tmp_path / "out", split)] for split in SPLITS)
    metres = np.abs(np.array(train)[:, None] - val) * [111_200, 70_870]
    assert metres.max(-1).min() > 159


@pytest.mark.parametrize(
    ("name", "shape", "options", "message"),
    [
        ("2021-01-01.tif", (5, 32, 32), {}, "expected 6 bands but found 5"),
        ("2021-01-01.tif", (6, 32, 31), {}, "is 31 x 32 pixels"),
        ("2021-01-01.tif", (6, 32, 32), {"east": 500_005}, r"from \(500005"),
        ("2021-01-01.tif", (6, 32, 32), {"crs": "EPSG:32632"}, "EPSG:32632"),
        (f"masks/{DATES[0]}.tif", (1, 16, 16), {}, "is 16 x 16 pixels"),
        ("spring.tif", (6, 32, 32), {}, "no date"),
        ("../b/2021-01-01.tif", (6, 32, 32), {"crs": None}, "no CRS"),
    ],
)
def test_an_image_that_does_not_fit_is_named(images, tmp_path, name, shape, options, message):
    file = write_tiff(images / "a" / name, np.ones(shape, np.int16), **options)
    with pytest.raises(KilnlineError, match=f"{file.name}.*{message}"):
        ingested(images, tmp_path / "out")


@pytest.mark.parametrize("kept", [0, 100, 6000])
def test_a_truncated_image_is_named(images, tmp_path, kept):
    file = images / "a" / f"{DATES[1]}.tif"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(KilnlineError, match=f"{file.name} is damaged"):
        ingested(images, tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,date\na/{0}.tif,2019-08-24\na/{1}.tif,2019-08-04\n", "utf-8"),
        ("Scenes\r\n\r\nDate;File\r\n24.08.2019;a\\{0}.tif\r\n;\r\n4.8.2019;a/{1}.tif", "utf-16"),
        ('"PATH"\t"DATE"\n a/{0}.tif \t8/24/2019\n"a/{1}.tif"\t8/4/2019 10:30\n', "utf-8-sig"),
        ('note,path,date\n"x\ny",a/{0}.tif,"Aug 24, 2019"\n,a/{1}.tif,20190804\n', "utf-8"),
        ("site|path|date\na|a/{0}.tif|2019-08-24\nA|a/{1}.tif|2019-08-04\n", "utf-8"),
    ],
)
def test_manifests_as_people_save_them(images, capsys, text, encoding):
    (images / "list.csv").write_bytes(text.format(*DATES).encode(encoding))
    scenes = [
        (one.site, one.file.stem, one.day, bool(one.mask)) for one in find_acquisitions(images)
    ]
    assert scenes == [
        ("a", DATES[1], date(2019, 8, 4), True),
        ("a", DATES[0], date(2019, 8, 24), False),
    ]
    assert "does not list 1 GeoTIFFs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,date\na/{0}.tif,01/02/2020", "line 2.*day or the month first"),
        ("path,date\na/{0}.tif,13/02/2020\na/{1}.tif,02/13/2020", "line 3.*unlike the rows"),
        ("path,date\na/{0}.tif,2020-02-30", "line 2.*no full date"),
        ("path,date\na/{0}.tif,43831", "line 2.*no full date"),
        ("path,date\n\nb.tif,2020-01-01", "line 3.*no file"),
        ("path,date\na/{0}.tif,2020-01-01\na/{0}.tif,2020-01-02", "line 3.*twice"),
        ("path,date\na/{0}.tif,Jan 1, 2020", "line 2.*3 cells"),
        ("path,when\na/{0}.tif,2020-01-01", "columns path and date"),
    ],
)
def test_a_bad_manifest_names_its_line(images, text, message):
    (images / "list.csv").write_text(text.format(*DATES))
    with pytest.raises(KilnlineError, match=message):
        find_acquisitions(images)


def test_listed_images_outside_the_source_are_read_unless_dvc_would_miss_them(images, tmp_path):
    manifest = tmp_path / "lists" / "list.csv"
    manifest.parent.mkdir()
    manifest.write_text(f"path,date\n../{images.name}/a/{DATES[1]}.tif,2020-01-01")
    assert ingested(manifest, tmp_path / "out")["train"] == 3
    assert not all(chip.usable.all() for chip in all_chips(tmp_path / "out"))  # it has its mask
    (images / f"a/{DATES[0]}.tif").rename(images / "a/.hidden.tif")
    manifest.write_text(f"path,date\n../{images.name}/a/.hidden.tif,2020-01-01")
    with pytest.raises(KilnlineError, match="DVC would miss"):
        ingested(manifest, tmp_path / "hidden")


def test_a_mangled_manifest_gives_scenes_or_our_error(images):
    rows = [f"a,{day},a/{day}.tif," for day in DATES]
    clean = np.frombuffer("\n".join(["site,date,path,mask", *rows]).encode(), np.uint8)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(200):
        content = clean.copy()
        content[rng.integers(len(clean), size=2)] = rng.choice([*b'\0\n\r",;/.- 19\xff'], 2)
        (images / "list.csv").write_bytes(content.tobytes())
        try:
            assert all(scene.file.is_file() for scene in find_acquisitions(images))
        except KilnlineError:
            refused += 1
    assert 0 < refused < 200


def test_dates_in_names_and_cells():
    names = [
        "2018-08-04.tif",
        "field_2018_08_04.TIF",
        "HLS.S30.T31UES.2018216T105621.v2.0.tif",
        "S2A_MSIL2A_20180804T105621_N0208_R094_T31UES_20180811T120000.tif",
        "LC08_L2SP_199025_20180804_20200831_02_T1.tif",
    ]
    cells = ["2018-08-04T10:56:21Z", "2018/8/4", "4 August 2018", "04-Aug-2018", "04.08.2018"]
    found = [*map(date_in_name, names), *read_dates(dict(enumerate(cells)))]
    assert found == [date(2018, 8, 4)] * 10
    assert date_in_name("tile_2018-13-40_2018366.tif") is None


def test_an_npz_is_read_whole_and_split_by_place(tmp_path):
    # Five places, each with a second chip that lies a few pixels from the first.
    places = np.repeat(np.arange(5.0), 2)[:, None] + np.tile([[0, 0], [0, 0.001]], (5, 1))
    arrays = write_npz(tmp_path / "train.npz", location_coords=places)
    found = ingested(tmp_path, tmp_path / "out")
    assert found["train"] + found["val"] + sum(found["left_out"].values()) == 10
    train, val = ({one.location[0] for one in Chips(tmp_path / "out", split)} for split in SPLITS)
    assert not train & val
    for chip in all_chips(tmp_path / "out"):
        row = np.abs(places - chip.location).sum(1).argmin()
        assert np.array_equal(chip.pixels.swapaxes(0, 1), arrays["pixels"][row])
        assert np.array_equal(chip.time, arrays["temporal_coords"][row])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": "2"}, "expected '1' but found '2'"),
        ({"format_version": None}, "format_version: expected an array"),
        ({"pixels": np.ones((10, 6, 2, 9, 9))}, r"\(10, 6, 2, 8, 8\) but found \(10, 6, 2, 9, 9\)"),
        ({"pixels": np.ones((10, 6, 8, 8))}, r"found float64 of shape \(10, 6, 8, 8\)"),
        ({"pixels": np.ones((10, 6, 2, 8, 8), order="F")}, "Fortran"),
        ({"pixels": np.array([{}])}, "pickled"),
        ({"pixels": np.full((10, 6, 2, 8, 8), np.nan)}, "no usable pixel"),
        ({"temporal_coords": np.ones((10, 3, 2))}, r"\(10, 2, 2\) but found .*\(10, 3, 2\)"),
        ({"temporal_coords": np.tile([100, 2020], (10, 2, 1))}, "year, day of year"),
        ({"location_coords": np.full((10, 2), 120)}, "latitude, longitude"),
        ({"location_coords": np.zeros((10, 2))}, "same ground"),
    ],
)
def test_a_wrong_npz_is_refused_with_expected_and_found(tmp_path, changes, message):
    write_npz(tmp_path / "a.npz", **changes)
    with pytest.raises(KilnlineError, match=message):
        ingested(tmp_path / "a.npz", tmp_path / "out")


def test_a_damaged_npz_or_store_is_named(tmp_path):
    file = tmp_path / "a.npz"
    write_npz(file)
    ingested(file, tmp_path / "out")
    (tmp_path / "out" / "val.pixels.bin").write_bytes(b"short")
    with pytest.raises(KilnlineError, match="val split is damaged"):
        Chips(tmp_path / "out", "val")
    clean = file.read_bytes()
    for at, content in enumerate([clean[:9000], clean[:9000] + bytes(4) + clean[9004:]]):
        file.write_bytes(content)
        with pytest.raises(KilnlineError, match=r"a\.npz is damaged"):
            ingested(file, tmp_path / f"{at}")


@needs_shared
@pytest.mark.slow
def test_the_sample_imagery_reads_alike_with_and_without_its_manifest(tmp_path):
    shutil.copytree(SHARED / "imagery", tmp_path / "bare", ignore=shutil.ignore_patterns("*.csv"))
    ingested(SHARED / "imagery", tmp_path / "listed", image_size=16)
    ingested(tmp_path / "bare", tmp_path / "found", image_size=16)
    assert stored_chips(tmp_path / "listed") == stored_chips(tmp_path / "found")
    manifest = json.loads((tmp_path / "found" / "dataset.json").read_text())
    assert manifest["description"].startswith("220 GeoTIFFs, 220 with a cloud mask")
    assert [len(manifest["counts"][split]) for split in SPLITS] == [5, 5]
