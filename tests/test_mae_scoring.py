import math

import numpy as np
import pytest
import torch

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.evaluation import clouds
from kilnline.branches.mae.evaluation.fills import exact_cloud, fill_cloud, spilling_cloud
from kilnline.branches.mae.evaluation.land_cover import accuracy_and_iou
from kilnline.branches.mae.evaluation.patches import baselines, guesses, pixel_errors
from kilnline.branches.mae.evaluation.variants import variants
from kilnline.branches.mae.features import chip_features
from kilnline.branches.mae.masking import stacked
from kilnline.branches.mae.probe import fit_probe
from kilnline.branches.mae.sources.synthetic import landscape
from kilnline.branches.mae.timelines import elapsed_days, from_other_dates
from kilnline.branches.mae.windows import cut
from tests.imagery import perturbed, small_model

BANDS = Bands([1500.0] * 6, [1000.0] * 6, [3000.0] * 6)


def test_baselines_equal_their_definitions_and_read_only_known_pixels():
    torch.manual_seed(0)
    pixels, known = torch.randn(1, 2, 3, 6, 7), torch.rand(1, 3, 6, 7) < 0.3
    known[0, :, 2, 3], known[0, :, 4, 4] = torch.tensor([False, True, True]), False
    found = baselines(pixels, known, torch.tensor([1.0, 2.0]))
    leaked = baselines(pixels + 9 * ~known[:, None], known, torch.tensor([1.0, 2.0]))
    torch.testing.assert_close(found, leaked)
    temporal, spatial = found["temporal_mean"][0], found["spatial_interpolation"][0]
    assert found["band_mean"][0, :, 1, 2, 3].tolist() == [1, 2]
    torch.testing.assert_close(temporal[:, 0, 2, 3], pixels[0, :, 1:, 2, 3].mean(1))
    weights = (known[0, 0].nonzero() - torch.tensor([2.0, 3.0])).norm(dim=1) ** -6
    expected = pixels[0, :, 0, known[0, 0]] @ weights / weights.sum()
    torch.testing.assert_close(spatial[:, 0, 2, 3], expected)
    torch.testing.assert_close(temporal[:, :, 4, 4], spatial[:, :, 4, 4])


def test_baselines_fall_back_when_a_date_or_a_window_shows_nothing():
    pixels, known = torch.full((2, 1, 2, 64, 64), 3.0), torch.zeros(2, 2, 64, 64, dtype=torch.bool)
    known[0, 0, :8, :8] = True
    for name, guess in baselines(pixels, known, torch.tensor([7.0])).items():
        assert (guess[1] == 7).all()
        assert (guess[0] - (7 if name == "band_mean" else 3)).abs().max() < 0.01


def test_errors_are_measured_in_the_right_units():
    bands = Bands([100.0, 0.0], [10.0, 100.0], [0.0, 0.0])
    truth, guess = torch.zeros(1, 2, 1), torch.tensor([[[0.0], [math.sqrt(3)]]])
    # The raw spectra are (100, 0) and (100, 173).
    assert pixel_errors(guess, truth, bands).flatten().tolist() == pytest.approx([1.5, 15_000, 60])


def test_a_pixel_is_taken_from_its_nearest_clear_date_or_from_between_two():
    days = elapsed_days(np.array([[2019, 356], [2020, 1], [2020, 31]]))
    pixels = np.array([10.0, 99, 50])[:, None, None, None].repeat(4, 3)
    usable = np.array([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 0, 0]], bool)[:, None]
    nearest, between = from_other_dates(pixels, usable, days, days[1])
    np.testing.assert_array_equal(nearest[0, 0], [10, 50, 10, np.nan])
    np.testing.assert_array_equal(between[0, 0], [20, 50, 10, np.nan])


def test_ssim_equals_its_formula():
    first, second = np.random.default_rng(0).random((2, 1, 11, 11))
    bell = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
    weights = np.outer(bell, bell).ravel()
    a, b = (np.average(one.ravel(), weights=weights) for one in (first, second))
    (aa, ab), (_, bb) = np.cov(first.ravel(), second.ravel(), aweights=weights, ddof=0)
    expected = (2 * a * b + 1e-4) * (2 * ab + 9e-4) / (a**2 + b**2 + 1e-4) / (aa + bb + 9e-4)
    assert clouds.ssim(first, second, 1)[0, 5, 5] == pytest.approx(expected)


def standardised_landscape(dates=4, size=12):
    chip, usable = landscape(0, 0, dates, size), np.ones((dates, size, size), bool)
    return chip._replace(pixels=BANDS.standardise(chip.pixels, usable), usable=usable)


@pytest.mark.parametrize("refiner", [0, 8])
@pytest.mark.parametrize("fade", [None, 2])
def test_no_fill_reads_what_lies_under_the_pasted_cloud(refiner, fade):
    models, chip = variants(perturbed(small_model(refiner=refiner))), standardised_landscape()
    mask = np.zeros((12, 12), bool)
    mask[1:11, 3:] = True
    cloud = spilling_cloud(mask, fade) if fade else exact_cloud(mask)
    other = chip._replace(pixels=chip.pixels.copy())
    other.pixels[1][:, mask] -= 0.3
    fills, others = (fill_cloud(models, one, 1, cloud, BANDS, 0) for one in (chip, other))
    assert fills.scored[cloud.opacity > 0].all()
    np.testing.assert_equal(fills.images, others.images)


def test_an_untrained_refiner_scores_exactly_as_the_blending_baseline():
    models, chip = variants(perturbed(small_model(refiner=8))), standardised_landscape()
    cloud = exact_cloud(np.indices((12, 12))[1] > 2)
    batch = stacked([cut(chip, [0, 1], 0, 0, 2, 8)]) | {"visible": torch.tensor([[1, 2]])}
    for found in (
        fill_cloud(models, chip, 1, cloud, BANDS, 0).images,
        guesses(models, batch, BANDS)[0],
    ):
        np.testing.assert_allclose(found["untrained"], found["blending"], atol=1e-5)
        assert not np.allclose(found["model"], found["blending"], atol=0.01)


def test_the_autoencoder_alone_is_the_model_that_a_refiner_was_added_to():
    refined = perturbed(small_model(refiner=8))
    plain = small_model()
    plain.load_state_dict(refined.state_dict(), strict=False)
    chip, cloud = standardised_landscape(), exact_cloud(np.indices((12, 12))[1] > 7)
    both, one = (
        fill_cloud(variants(one), chip, 1, cloud, BANDS, 0).images for one in (refined, plain)
    )
    np.testing.assert_array_equal(both["without_refiner"], one["model"])
    np.testing.assert_array_equal(both["untrained_without_refiner"], one["untrained"])
    np.testing.assert_array_equal(both["blending"], one["blending"])
    assert not np.allclose(one["model"], one["untrained"], atol=0.01)


def test_under_a_tight_mask_the_rim_is_scored_and_spoils_only_a_fill_that_trusts_it():
    chip = standardised_landscape(size=24)
    chip.pixels[:] = chip.pixels[0] + np.arange(4)[:, None, None, None] / 100
    cloud = spilling_cloud(np.indices((24, 24))[1] < 6, fade=2)
    fills = fill_cloud(variants(small_model(refiner=8)), chip, 1, cloud, BANDS, 0)
    assert fills.gap[:, :9].all() and fills.scored[:, :12].all() and not fills.scored[:, 16:].any()
    errors = {key: np.square(image - chip.pixels[1]).mean() for key, image in fills.images.items()}
    assert errors["model"] < 0.5 * errors["as_masked"]


def test_the_shifted_baseline_follows_a_change_that_the_clear_pixels_show():
    chip = standardised_landscape()
    chip.pixels[:] = chip.pixels[0]
    chip.pixels[1] += 0.1
    cloud = exact_cloud(np.indices((12, 12))[1] > 7)
    images = fill_cloud(variants(small_model()), chip, 1, cloud, BANDS, 0).images
    np.testing.assert_allclose(images["shifted_time_interpolation"], chip.pixels[1], atol=1e-4)
    assert np.abs(images["time_interpolation"] - chip.pixels[1]).max() == pytest.approx(0.1, 0.01)


def test_a_patch_that_the_images_edge_cuts_has_the_features_of_its_ground():
    model, chip = small_model(), landscape(0, 0, 2, 8)
    whole = chip._replace(pixels=np.ones((2, 6, 8, 8)), usable=np.ones((2, 8, 8), bool))
    part = chip._replace(pixels=whole.pixels[..., :5, :6], usable=whole.usable[:, :5, :6])
    torch.testing.assert_close(chip_features(model, part), chip_features(model, whole))


def test_accuracy_and_mean_iou_by_hand():
    # Truth: a a a b. Guess: a a b c. Class c is not on the ground, so it has no IoU of its own.
    right, true, predicted = [2, 0, 0], [3, 1, 0], [2, 1, 1]
    assert accuracy_and_iou(np.array([right, true, predicted], float)).tolist() == [0.5, 1 / 3]


def test_a_probe_keeps_the_labels_codes_whatever_the_features_scale():
    torch.manual_seed(0)
    features = torch.randn(3, 400)
    labels = torch.where(features[0] > features[1], 60, 11)
    features = features * torch.tensor([[1000.0], [0.01], [0.0]]) + 5
    probe = fit_probe(features[:, :200], labels[:200], 0.003)
    assert (probe.classify(features[:, 200:]) == labels[200:]).float().mean() > 0.95
