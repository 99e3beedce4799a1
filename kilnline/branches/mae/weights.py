"""Building a model, starting it from a checkpoint, saving it and loading it."""

import pickle
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from kilnline.branches.mae.data.chips import Geometry
from kilnline.branches.mae.data.published import CONFIG_FILE, Published, model_path, read_published
from kilnline.branches.mae.prithvi import Config, PrithviMAE, load
from kilnline.branches.mae.refined import RefinedMAE
from kilnline.branches.mae.settings import ModelSettings, check_patches
from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.files import read_json
from kilnline.core.formats import Format

MODEL = Format("kilnline-mae-model", 2)
# The refiner is kept apart, so that the autoencoder's file has the reference's keys and no others.
WEIGHTS_FILE, REFINER_FILE = "model.safetensors", "refiner.safetensors"
_MATCH_THE_CHECKPOINT = (
    "Set mae.model.size, mae.model.coordinates and mae.data.channels to match the checkpoint."
)

Tensors = Mapping[str, torch.Tensor]


def model_config(settings: ModelSettings, geometry: Geometry) -> Config:
    shape = settings.shape
    return Config(
        img_size=(geometry.image_size, geometry.image_size),
        patch_size=(settings.patch_frames, shape.patch_size, shape.patch_size),
        num_frames=geometry.frames,
        in_chans=geometry.channels,
        embed_dim=shape.width,
        depth=shape.depth,
        num_heads=shape.heads,
        decoder_embed_dim=shape.decoder_width,
        decoder_depth=shape.decoder_depth,
        decoder_num_heads=shape.decoder_heads,
        coords_encoding=settings.coordinates,
        mask_ratio=settings.mask_ratio,
        norm_pix_loss=settings.norm_pix_loss,
    )


def published_config(published: Published) -> Config:
    """The reference's constructor takes a single number for a square, and has these defaults."""
    given, value = published.config, published.value
    size, patch = (
        value(key, tuple[int, ...] if isinstance(given.get(key), list) else int)
        for key in ("img_size", "patch_size")
    )
    optional = {"mlp_ratio": float, "coords_encoding": tuple[str, ...], "coords_scale_learn": bool}
    optional |= {"mask_ratio": float, "norm_pix_loss": bool}
    defaults: dict[str, Any] = {"coords_encoding": (), "coords_scale_learn": False}
    return Config(
        (size, size) if isinstance(size, int) else size,
        (1, patch, patch) if isinstance(patch, int) else patch,
        **{one.name: value(one.name, int) for one in fields(Config) if one.type is int},
        **defaults
        | {key: value(key, hint) for key, hint in optional.items() if given.get(key) is not None},
    )


def load_published(
    published: Published, geometry: Geometry | None = None, refiner: int = 0, **changes: Any
) -> PrithviMAE:
    """With `geometry`, for windows of that size. `changes` are other fields of its config."""
    config, file = published_config(published), published.folder / CONFIG_FILE
    if geometry:
        size, frames = geometry.image_size, geometry.frames
        config = replace(config, img_size=(size, size), num_frames=frames, **changes)
        check_patches(frames, size, config.patch_size, config.mask_ratio, "mae.")
    try:
        if (
            config.embed_dim % config.num_heads
            or config.decoder_embed_dim % config.decoder_num_heads
        ):
            raise ValueError("its heads do not divide its width")
        model = _network(config, refiner)
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise KilnlineError(f"{file} describes no model ({error}). Download it again.") from None
    start_from(model, published.weights(), f"It does not fit {file}. Download both again.")
    return model.eval()


def build_model(
    settings: ModelSettings, geometry: Geometry, seed: int, path: Path | None = None
) -> PrithviMAE:
    """`path` is where its checkpoint lies, if that has been looked up already."""
    torch.manual_seed(seed)
    if settings.checkpoint and not path:
        path = model_path(settings.checkpoint)
    if path and (published := read_published(path)):
        objective = {"mask_ratio": settings.mask_ratio, "norm_pix_loss": settings.norm_pix_loss}
        return load_published(published, geometry, settings.refiner, **objective)
    config = model_config(settings, geometry)
    check_patches(
        geometry.frames, geometry.image_size, config.patch_size, config.mask_ratio, "mae."
    )
    model = _network(config, settings.refiner)
    if path:
        start_from(model, path / WEIGHTS_FILE if path.is_dir() else path)
        if (path / CONFIG_FILE).is_file():
            _require_same_heads(model.config, path / CONFIG_FILE)
        if isinstance(model, RefinedMAE) and (path / REFINER_FILE).is_file():
            state = _read_state(path / REFINER_FILE)
            _load(
                model.refiner,
                dict(model.refiner.named_parameters()),
                state,
                path / REFINER_FILE,
                "Set mae.model.refiner to match.",
            )
    return model


def _network(config: Config, refiner: int) -> PrithviMAE:
    return (
        RefinedMAE(config, refiner) if refiner and not config.norm_pix_loss else PrithviMAE(config)
    )


def _require_same_heads(config: Config, file: Path) -> None:
    """Weights of the right shape still mean something else when split into other heads."""
    stored = read_json(file)
    for key, name in (("num_heads", "heads"), ("decoder_num_heads", "decoder_heads")):
        if isinstance(stored, dict) and stored.get(key) not in (None, getattr(config, key)):
            raise KilnlineError(f"{file} has {stored[key]} {name}. Set mae.model.{name} to that.")


def start_from(model: PrithviMAE, file: Path, fix: str = _MATCH_THE_CHECKPOINT) -> None:
    """Load a state dict with the reference's keys. Position tables stay as they were built."""
    stored = {_current_key(key): tensor for key, tensor in _read_state(file).items()}
    stored = {key: tensor for key, tensor in stored.items() if not key.endswith("pos_embed")}
    _load(model, _of_autoencoder(dict(model.named_parameters())), stored, file, fix)


def _of_autoencoder(state: Tensors) -> Tensors:
    return {key: tensor for key, tensor in state.items() if not key.startswith("refiner.")}


def _load(
    module: torch.nn.Module, expected: Tensors, stored: Tensors, file: Path, fix: str
) -> None:
    for key in sorted(expected.keys() | stored.keys()):
        ours, theirs = (
            list(state[key].shape) if key in state else "nothing" for state in (expected, stored)
        )
        if ours != theirs:
            raise KilnlineError(f"{file}: for {key}, expected {ours} but found {theirs}. {fix}")
    module.load_state_dict(stored, strict=False)


def _read_state(file: Path) -> dict[str, torch.Tensor]:
    try:
        state: Any = (
            load_file(file)
            if file.suffix.lower() == ".safetensors"
            else torch.load(file, map_location="cpu", weights_only=True)
        )
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
        state = None
    for wrapper in ("model", "state_dict"):
        state = state.get(wrapper, state) if isinstance(state, dict) else state
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise KilnlineError(
            f"{file} is missing or damaged, or holds more than tensors; nothing else is unpickled. "
            "Give mae.model.checkpoint a plain state dict, as .pt or .safetensors."
        )
    return state


def _current_key(key: object) -> str:
    """Older checkpoints have a wrapper's name in their keys, or no encoder and decoder prefix."""
    name = str(key).replace("_timm_module.", "")
    if name.startswith(("encoder.", "decoder.")):
        return name
    in_decoder = name.startswith(("decoder_", "mask_token")) or "_embed_dec." in name
    return f"{'decoder' if in_decoder else 'encoder'}.{name}"


def save_model(model: PrithviMAE, folder: Path) -> None:
    files, width = {WEIGHTS_FILE: _of_autoencoder(model.state_dict())}, 0
    if isinstance(model, RefinedMAE):
        files[REFINER_FILE], width = model.refiner.state_dict(), model.refiner.width
    MODEL.write(folder / CONFIG_FILE, asdict(model.config) | {"refiner": width})
    for name, state in files.items():
        tensors = {key: tensor.cpu().contiguous() for key, tensor in state.items()}
        (folder / name).write_bytes(save(tensors))  # so that a full disk is an OSError


def load_model(folder: Path) -> PrithviMAE:
    stored, name = MODEL.read(folder / CONFIG_FILE), WEIGHTS_FILE
    width = stored["refiner"] if stored["format_version"] > 1 else 0
    try:
        model = load(folder)
        if width:
            state, name = model.state_dict(), REFINER_FILE
            model = RefinedMAE(model.config, width)
            model.load_state_dict(state, strict=False)
            model.refiner.load_state_dict(load_file(folder / name))
        return model.eval()
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        raise KilnlineError(
            f"{folder}: {name} is damaged or does not fit {CONFIG_FILE} "
            f"({str(error).partition(chr(10))[0]}). {RESTORE}"
        ) from None
