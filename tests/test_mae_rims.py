"""The cloud and shadow that a mask misses, and how `reconstruct` keeps them out of its fills."""

from collections import Counter

import numpy as np
import pytest

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import Chip
from kilnline.branches.mae.filling import predicted_gaps
from kilnline.branches.mae.inference import reconstruct
from kilnline.branches.mae.inference.inputs import Options, given_images
from kilnline.branches.mae.rims import REACH, without_missed_clouds
from tests.imagery import DATES, perturbed, read_tiff, small_model, write_tiff
from tests.project import SHARED, needs_shared

GRASS = [350, 650, 400, 3800, 1800, 900]
SOIL = [1000, 1300, 1600, 2400, 3200, 2600]
HAZE = [1400, 1600, 1400, 4000, 2300, 1600]
SHADOW = [200, 300, 200, 1300, 600, 300]
SNOW = [6500, 6600, 6500, 5800, 700, 600]
BANDS = Bands([660.0, 880, 840, 3150, 2120, 1370], [750.0] * 6, [660.0, 880, 840, 3150, 2120, 1370])


def meadow(dates=5, width=60):
    return np.tile(np.array(GRASS, np.int16)[:, None, None], (dates, 1, 8, width))


def paint(image, columns, spectrum):
    image[..., columns] = np.array(spectrum)[:, None, None]


def gap_widths(pixels, date):
    """Mask the date's first four columns, and count each date's columns of gap after that."""
    usable = np.ones_like(pixels[:, 0], bool)
    usable[date, :, :4] = False
    time = np.array([[2020, 100 + 5 * number] for number in range(len(pixels))], float)
    chip = Chip("meadow", BANDS.standardise(pixels, usable), usable, time, np.zeros(2))
    grown = without_missed_clouds(chip, BANDS, date)
    assert not (grown.pixels * ~grown.usable[:, None]).any()
    return (~grown.usable).any(1).sum(1).tolist()


def gap_width(pixels, date=2):
    return gap_widths(pixels, date)[date]


@pytest.mark.parametrize("spectrum", [HAZE, SHADOW])
@pytest.mark.parametrize("width", [1, 12])
@pytest.mark.parametrize("date", [0, 2, 4])
def test_a_gap_grows_over_a_rim_of_any_width_and_a_fringe(spectrum, width, date):
    pixels = meadow()
    paint(pixels[date], slice(4, 4 + width), spectrum)
    assert gap_width(pixels, date) == 4 + width + 2


def test_an_exact_mask_stays_beside_snow_a_harvest_or_haze_that_does_not_touch_it():
    snowy, harvested, hazy = meadow(), meadow(), meadow()
    paint(snowy[2], slice(None), SNOW)
    paint(harvested[2:], slice(4, 20), SOIL)
    paint(hazy[2], slice(8, 20), HAZE)
    assert [gap_width(one) for one in (meadow(), snowy, harvested, hazy)] == [4] * 4


def test_a_missed_cloud_on_the_next_date_hides_no_rim():
    pixels = meadow()
    paint(pixels[2:4], slice(4, 10), HAZE)
    assert gap_width(pixels) == 12


def test_a_cloud_without_a_mask_is_not_copied_from_but_stays_on_the_date_to_fill():
    pixels = meadow()
    paint(pixels[1], slice(30, 40), SNOW)  # an ice cloud looks so too
    paint(pixels[3], slice(40, 50), SNOW)
    assert gap_widths(pixels, 1) == [0, 4, 0, 10, 0]


def test_a_lone_image_is_compared_with_itself():
    pixels = meadow(dates=1)
    paint(pixels[0], slice(4, 7), HAZE)
    assert gap_width(pixels, 0) == 9


def test_a_gap_grows_no_further_than_its_reach():
    pixels = meadow()
    paint(pixels[2], slice(None), HAZE)
    assert gap_width(pixels) == 4 + REACH


@pytest.mark.parametrize("refiner", [0, 8])
def test_a_fill_cannot_recall_which_dates_were_cloudy_in_training(refiner):
    model, pixels = perturbed(small_model(refiner=refiner)), meadow(dates=2, width=8)
    usable = np.ones((2, 8, 8), bool)
    usable[0, :4] = False

    def fill(first, second):
        time = np.array([[2020, first], [2020, second]], float)
        chip = Chip("meadow", BANDS.standardise(pixels, usable), usable, time, np.zeros(2))
        return predicted_gaps(model, chip)[0]

    assert np.array_equal(fill(100, 105), fill(200, 205))
    assert np.array_equal(fill(100, 105), fill(100, 200)) == (not refiner)


def filled(paths, out, **options):
    """An untrained refiner spreads the pixels around a gap, so any rim that is left shows."""
    images = given_images(paths, BANDS, Options())
    ((_, counts),) = reconstruct.reconstruct(small_model(refiner=8), BANDS, images, out, **options)
    return read_tiff(out), counts


@pytest.mark.parametrize("block", [8, 512])
def test_by_default_no_rim_is_left_or_spreads_into_the_fill(tmp_path, monkeypatch, block):
    monkeypatch.setattr(reconstruct, "_BLOCK_PIXELS", block)
    pixels, mask = meadow(dates=3), np.zeros((1, 8, 60), np.uint8)
    mask[..., :4] = 1
    paint(pixels[1], slice(22), HAZE)
    for day, image in zip(DATES, pixels, strict=True):
        write_tiff(tmp_path / f"in/{day}.tif", image)
    write_tiff(tmp_path / f"in/masks/{DATES[1]}.tif", mask)
    paths = [tmp_path / f"in/{DATES[1]}.tif", tmp_path / "in"]
    image, counts = filled(paths, tmp_path / "f.tif")
    np.testing.assert_allclose(image, pixels[0], atol=1)
    assert counts == Counter(filled=8 * 24, rim=8 * 20)
    assert read_tiff(tmp_path / "filled_pixels/f.tif")[0, 0].tolist() == [1] * 24 + [0] * 36
    image, counts = filled(paths, tmp_path / "f.tif", widen=0)
    np.testing.assert_allclose(image, pixels[1], atol=1)
    assert counts == Counter(filled=8 * 4)


@needs_shared
def test_a_real_cloud_does_not_stay_white(tmp_path):
    folder = SHARED / "imagery/belgium_b"
    cloud = read_tiff(folder / "masks/2019-04-26.tif")[0] == 1
    paths = [folder / "2019-04-26.tif", *folder.glob("2019-0[45]-*.tif")]
    ground = read_tiff(folder / "2019-04-21.tif")[0, cloud].mean()
    by_default = filled(paths, tmp_path / "f.tif")[0][0, cloud].mean()
    as_masked = filled(paths, tmp_path / "f.tif", widen=0)[0][0, cloud].mean()
    assert abs(by_default - ground) < 250 and as_masked - ground > 600
