import copy
import dataclasses
import datetime

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from kilnline.branches.mae import prithvi
from kilnline.branches.mae.data.bands import fit_bands, write_standardised
from kilnline.branches.mae.data.chips import Chips, Geometry
from kilnline.branches.mae.data.settings import TokenizerSettings
from kilnline.branches.mae.masking import fixed_batch, predict, usable_share
from kilnline.branches.mae.settings import MaeTrainSettings, ModelSettings, Settings
from kilnline.branches.mae.training import MaskedObjective, validation_count
from kilnline.branches.mae.weights import load_model, model_config, save_model, start_from
from kilnline.config.runtime import Runtime
from kilnline.config.schema import build
from kilnline.core.errors import KilnlineError
from kilnline.engine.loop import train
from tests.imagery import ingested, perturbed, small_model
from tests.project import SHARED, needs_shared


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    root = tmp_path_factory.mktemp("chips")
    ingested("builtin", root / "raw", places=20)
    (root / "tokens").mkdir()
    bands = fit_bands(Chips(root / "raw", "train"), TokenizerSettings())
    write_standardised(root / "raw", bands, root / "tokens")
    return root / "tokens"


def objective(tokens, model=None, **changes):
    defaults = {"steps": 4, "batch_size": 6, "precision": "float32", "validations": 1}
    return MaskedObjective(model or small_model(), tokens, MaeTrainSettings(**defaults | changes))


@needs_shared
def test_every_tensor_matches_the_reference():
    folder = SHARED / "prithvi_parity"
    model, given = prithvi.load(folder), load_file(folder / "inputs.safetensors")
    pixels, time, location = (given[k] for k in ("pixels", "temporal_coords", "location_coords"))
    config, visible = model.config, model.visible_patches(given["noise"])
    output = model(pixels, time, location, visible)
    normalising = copy.copy(model)
    normalising.config = dataclasses.replace(config, norm_pix_loss=True)
    every = copy.copy(model)
    every.config = dataclasses.replace(config, mask_ratio=0)
    hidden = output.hidden[..., None].expand_as(output.patches)
    found = {
        "loss": output.loss,
        "pred": prithvi.unpatchify(output.patches, config.patch_size, config.grid()),
        "mask": prithvi.unpatchify(hidden, config.patch_size, config.grid())[:, 0],
        "pred_patches": output.patches,
        "patch_mask": output.hidden,
        "ids_restore": every.visible_patches(given["noise"]).argsort(1),
        "latent": output.latent,
        "features": model.encoder(pixels, time, location),
        "features_resized": model.encoder(given["pixels_resized"], time[:1], location[:1]),
        "loss_no_coords": model(pixels, visible=visible).loss,
        "loss_norm_pix": normalising(pixels, time, location, visible).loss,
    }
    expected = load_file(folder / "expected.safetensors")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    built = prithvi.PrithviMAE(config)
    torch.testing.assert_close(dict(built.named_buffers()), dict(model.named_buffers()))


@pytest.mark.parametrize(
    ("size", "encoder", "decoder"),
    [
        ("tiny", 5_634_050, 26_107_394),
        ("100M", 86_237_186, 26_402_306),
        ("300M", 303_886_338, 26_533_378),
        ("600M", 631_188_482, 26_479_770),
    ],
)
def test_sizes_have_the_published_parameter_counts(size, encoder, decoder):
    with torch.device("meta"):
        model = prithvi.PrithviMAE(model_config(ModelSettings(size), Geometry(6, 4, 224, 224)))
    counts = [sum(one.numel() for one in part.parameters()) for part in model.children()]
    assert counts == [encoder, decoder]


def test_another_frame_count_equals_a_model_built_for_it():
    model = perturbed(small_model())
    longer = prithvi.PrithviMAE(dataclasses.replace(model.config, num_frames=5))
    longer.load_state_dict(dict(model.named_parameters()), strict=False)
    pixels, time = torch.randn(2, 6, 5, 12, 16), torch.rand(2, 5, 2) * 300
    visible = model.visible_patches(torch.rand(2, 60))
    outputs = [one(pixels, time, None, visible).patches for one in (model, longer)]
    torch.testing.assert_close(*outputs)


def test_a_nan_coordinate_is_left_out_of_its_row_only():
    encoder, pixels = perturbed(small_model()).encoder, torch.randn(2, 6, 2, 8, 8)
    time, location = torch.full((2, 2, 2), 100.0), torch.tensor([[torch.nan] * 2, [50.0, 3.0]])
    found, without = encoder(pixels, time, location), encoder(pixels, time)
    torch.testing.assert_close(found[0], without[0])
    assert (found[1] - without[1]).abs().max() > 1e-2


def test_the_unfused_bfloat16_path_computes_the_same_attention():
    parts = torch.randn(3, 2, 2, 9, 16).bfloat16()
    expected = torch.nn.functional.scaled_dot_product_attention(*parts.float())
    torch.testing.assert_close(prithvi.attention(*parts).float(), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("changes", [{}, {"norm_pix_loss": True}, {"refiner": 8}])
def test_hidden_pixels_never_reach_the_prediction(tokens, changes):
    model = perturbed(small_model(**changes))
    batch = fixed_batch(model, objective(tokens).val_windows, range(8))
    predicted, hidden = predict(model, batch)
    assert hidden.float().mean() == 0.75
    changed = batch | {"pixels": batch["pixels"] + 9 * hidden[:, None]}
    assert torch.equal(predict(model, changed)[0], predicted)


def test_a_refiner_leaves_the_autoencoders_gradients_and_file_as_they_are(tokens, tmp_path):
    plain, refined = small_model(), perturbed(small_model(refiner=8))
    refined.load_state_dict(plain.state_dict(), strict=False)
    for model in (plain, refined):
        one = objective(tokens, model, cloud_share=0)
        one(one.batch(0, range(6))).total.backward()
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(refined.get_parameter(name).grad, weight.grad)
    assert all(weight.grad.any() for weight in refined.refiner.parameters())
    save_model(refined, tmp_path)
    torch.testing.assert_close(prithvi.load(tmp_path).state_dict(), plain.state_dict())
    torch.testing.assert_close(load_model(tmp_path).state_dict(), refined.state_dict())


@pytest.mark.parametrize("norm_pix_loss", [False, True])
def test_unusable_pixels_stay_out_of_the_loss(norm_pix_loss):
    model, pixels = small_model(norm_pix_loss=norm_pix_loss), torch.randn(1, 6, 2, 8, 8)
    usable, visible = torch.ones(1, 2, 8, 8, dtype=torch.bool), torch.tensor([[0, 1]])
    usable[0, 1, :3] = False
    clear = model(pixels, visible=visible, usable=usable)
    cloudy = model(pixels + 50 * ~usable[:, None], visible=visible, usable=usable)
    assert clear.scored == 128 - 32 - 24
    torch.testing.assert_close(clear.error, cloudy.error)


@pytest.mark.parametrize("norm_pix_loss", [False, True])
def test_decoding_only_hidden_patches_gives_the_same_loss_and_gradients(tokens, norm_pix_loss):
    model = perturbed(small_model(norm_pix_loss=norm_pix_loss, decoder_depth=2))
    batch = fixed_batch(model, objective(tokens).val_windows, range(8))
    batch["usable"][::2, 1, :3] = False
    whole, part = (model(**batch, hidden_only=only) for only in (False, True))
    assert part.patches.shape[1] == 0.75 * whole.patches.shape[1]
    found, expected = (
        (output.loss, *torch.autograd.grad(output.loss, [*model.parameters()]))
        for output in (part, whole)
    )
    torch.testing.assert_close(found, expected)


def test_a_batch_does_not_depend_on_how_it_is_split(tokens):
    one = objective(tokens, jitter=0.1, coordinate_dropout=0.5)
    whole, pieces = one.batch(3, range(6)), [one.batch(3, range(2)), one.batch(3, range(2, 6))]
    joined = {name: torch.cat([piece[name] for piece in pieces]) for name in whole}
    torch.testing.assert_close(joined, whole, rtol=0, atol=0, equal_nan=True)
    assert not torch.equal(one.batch(4, range(6))["noise"], whole["noise"])


def test_drawn_windows_are_true_crops_on_distinct_dates_in_order(tokens):
    windows, rng = objective(tokens).train_windows, np.random.default_rng(0)
    windows.frames = 6  # more than a chip's four dates
    numbers = np.zeros(200, int)
    drawn = windows.drawn(numbers, rng.random((200, windows.draws_per_row)))
    chip = windows.chips[0]
    corners = {
        chip.pixels[..., y : y + 8, x : x + 8].tobytes(): (y, x) for y, x in np.ndindex(9, 9)
    }
    found = [corners[pixels[:4].tobytes()] for pixels in drawn["pixels"]]
    assert {*np.ravel(found)} == {*range(9)}
    for (y, x), usable in zip(found, drawn["usable"], strict=True):
        assert np.array_equal(usable[:4], chip.usable[:, y : y + 8, x : x + 8])
    assert (drawn["time"][:, :4] == chip.time).all()
    assert np.isnan(drawn["time"][:, 4:]).all() and not drawn["usable"][:, 4:].any()


def test_pixels_and_their_mask_take_all_eight_flips_together(tokens):
    one = objective(tokens, batch_size=200)
    batch, ramp = one.batch(0, range(200)), torch.arange(64.0).view(8, 8)
    batch["pixels"][:], batch["usable"][:] = ramp + 1, ramp != 1
    inputs = one.inputs(batch)
    assert len(inputs["pixels"].unique(dim=0)) == 8
    assert (inputs["pixels"].sum((-1, -2)) == 64 * 65 / 2 - 2).all()


@pytest.mark.parametrize(("refiner", "tolerance"), [(0, 0), (24, 0.02)])
def test_a_step_needs_no_host_and_costs_the_stated_flops(tokens, refiner, tolerance):
    one = objective(tokens, small_model(decoder_depth=2, refiner=refiner), jitter=0.1)
    batch = {name: value.to("meta") for name, value in one.batch(0, range(6)).items()}
    assert torch.float64 not in {value.dtype for value in batch.values()}
    with FlopCounterMode(display=False) as counter:
        one.to("meta")(batch).total.backward()
    # Torch counts the weight gradient of the two depthwise convolutions as if they were dense.
    miscounted = 2 * 2 * 9 * refiner * (refiner - 1) * batch["usable"].numel()
    assert counter.get_total_flops() - miscounted == pytest.approx(
        6 * one.cost(4).row_flops, rel=tolerance
    )


def test_many_short_epochs_make_few_validations(tokens):
    counts = [
        validation_count(one.settings, one)
        for one in (objective(tokens, epochs=epochs) for epochs in (3, 600))
    ]
    assert counts == [3, 20]


def test_training_drops_each_coordinate_at_its_rate_and_shows_clear_patches_first(tokens):
    one = objective(tokens, batch_size=600, coordinate_dropout=0.3)
    batch = one.inputs(one.batch(0, range(600)))
    no_time, no_place = batch["time"][:, 0, 0].isnan(), batch["location"][:, 0].isnan()
    rates = [lost.float().mean().item() for lost in (no_time, no_place, no_time & no_place)]
    assert rates == pytest.approx([0.3, 0.3, 0.09], abs=0.06)
    whole = usable_share(one.model, batch["usable"]) == 1
    assert not whole.all()
    assert torch.equal(whole.gather(1, batch["visible"]).sum(1), whole.sum(1).clamp(max=2))


def test_accumulation_and_recomputing_leave_the_result_alone(tokens, tmp_path):
    runs = [objective(tokens), objective(tokens, accumulation=3, activation_checkpointing=True)]
    runtime = Runtime(device="cpu", progress=False)
    losses = [
        [entry["loss"] for entry in train(one, one.settings, runtime, tmp_path / f"{at}").train]
        for at, one in enumerate(runs)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)
    scales = [one for name, one in runs[0].model.named_parameters() if name.endswith(".scale")]
    assert len(scales) == 4 and all(scale != 0.1 for scale in scales)


@pytest.mark.parametrize("spelling", ["current", "first", "wrapped", "safetensors"])
def test_starts_from_a_checkpoint_of_another_image_size(tmp_path, spelling):
    donor = perturbed(prithvi.PrithviMAE(dataclasses.replace(small_model().config, num_frames=3)))
    state, file = donor.state_dict(), tmp_path / "weights.pt"
    if spelling == "first":
        state = {f"_timm_module.{key.partition('.')[2]}": one for key, one in state.items()}
    if spelling == "safetensors":
        save_file(state, file := tmp_path / "weights.safetensors")
    else:
        torch.save({"model": state} if spelling == "wrapped" else state, file)
    model = small_model(checkpoint=str(file))
    torch.testing.assert_close(dict(model.named_parameters()), dict(donor.named_parameters()))


def test_refuses_a_checkpoint_that_is_wrong_damaged_or_more_than_tensors(tmp_path):
    file = tmp_path / "weights.pt"
    torch.save(small_model(decoder_width=64).state_dict(), file)
    with pytest.raises(KilnlineError, match=r"decoder.*expected \[32\] but found \[64\]"):
        start_from(small_model(), file)
    for content in (file.read_bytes()[:5000], b"", b"hello"):
        file.write_bytes(content)
        with pytest.raises(KilnlineError, match="damaged"):
            start_from(small_model(), file)
    torch.save({"model": small_model().state_dict(), "saved": datetime.date(2020, 1, 1)}, file)
    with pytest.raises(KilnlineError, match="more than tensors"):
        start_from(small_model(), file)


def test_a_saved_model_with_other_heads_or_cut_short_is_named(tmp_path):
    save_model(small_model(), tmp_path)
    with pytest.raises(KilnlineError, match="has 2 heads"):
        small_model(checkpoint=str(tmp_path), heads=4)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(KilnlineError, match=r"model\.safetensors is damaged"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"model": {"width": 40}}, "model.width"),
        ({"model": {"patch_frames": 2}}, "model.patch_frames"),
        ({"data": {"image_size": 30}}, "data.image_size"),
        ({"data": {"image_size": 4, "frames": 2}}, "model.mask_ratio"),
        ({"data": {"channels": 4}}, "data.channels"),
        ({"tokenizer": {"mean": [1, 2]}}, "tokenizer.mean"),
        ({"evaluate": {"true_colour": [7, 2, 1]}}, "evaluate.true_colour"),
        ({"export": {"formats": ["gguf"]}}, "export.formats"),
    ],
)
def test_impossible_settings_name_their_key(values, key):
    with pytest.raises(KilnlineError, match=f"^mae.{key}: "):
        build(Settings, values, "mae")
