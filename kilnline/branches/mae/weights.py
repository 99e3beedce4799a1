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
from kilnline.core.errors import RESTORE, KilnlineError, Wording
from kilnline.core.files import read_json
from kilnline.core.formats import Format

MODEL = Format("kilnline-mae-model", 2)
# The refiner is kept apart, so that the autoencoder's file has the reference's keys and no others.
WEIGHTS_FILE = "model.safetensors"
REFINER_FILE = "refiner.safetensors"
_OPTIONAL_KEYS = {  # of a published config
    "mlp_ratio": float,
    "coords_encoding": tuple[str, ...],
    "coords_scale_learn": bool,
    "mask_ratio": float,
    "norm_pix_loss": bool,
}
_MATCH_THE_CHECKPOINT = Wording(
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
    """Read a published config as the reference's constructor would, with its defaults."""
    values = {
        field.name: published.value(field.name, int)
        for field in fields(Config)
        if field.type is int
    }
    values |= {"coords_encoding": (), "coords_scale_learn": False}
    for key, kind in _OPTIONAL_KEYS.items():
        if published.config.get(key) is not None:
            values[key] = published.value(key, kind)
    # A single number stands for a square, and in a patch for one date.
    size = _number_or_shape(published, "img_size")
    patch = _number_or_shape(published, "patch_size")
    return Config(
        img_size=(size, size) if isinstance(size, int) else size,
        patch_size=(1, patch, patch) if isinstance(patch, int) else patch,
        **values,
    )


def _number_or_shape(published: Published, key: str) -> int | tuple[int, ...]:
    is_list = isinstance(published.config.get(key), list)
    return published.value(key, tuple[int, ...] if is_list else int)


def load_published(
    published: Published, geometry: Geometry | None = None, refiner: int = 0, **changes: Any
) -> PrithviMAE:
    """Load a published model.

    With `geometry` it is built for windows of that size, and `changes` replace other fields of its
    config.
    """
    config = published_config(published)
    file = published.folder / CONFIG_FILE
    if geometry:
        size = geometry.image_size
        frames = geometry.frames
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
    start_from(model, published.weights(), Wording(f"It does not fit {file}. Download both again."))
    return model.eval()


def build_model(
    settings: ModelSettings, geometry: Geometry, seed: int, path: Path | None = None
) -> PrithviMAE:
    """Build the model to train. `path` is its checkpoint, if that has been looked up already."""
    torch.manual_seed(seed)
    if settings.checkpoint and not path:
        path = model_path(settings.checkpoint)
    published = read_published(path) if path else None
    if published:
        objective = {"mask_ratio": settings.mask_ratio, "norm_pix_loss": settings.norm_pix_loss}
        return load_published(published, geometry, settings.refiner, **objective)
    config = model_config(settings, geometry)
    check_patches(
        geometry.frames, geometry.image_size, config.patch_size, config.mask_ratio, "mae."
    )
    model = _network(config, settings.refiner)
    if path:
        _start_from_export(model, path)
    return model


def _start_from_export(model: PrithviMAE, path: Path) -> None:
    """Load a file of weights, or a folder's autoencoder and, if both have one, its refiner."""
    start_from(model, path / WEIGHTS_FILE if path.is_dir() else path)
    if (path / CONFIG_FILE).is_file():
        _require_same_heads(model.config, path / CONFIG_FILE)
    file = path / REFINER_FILE
    if isinstance(model, RefinedMAE) and file.is_file():
        expected = dict(model.refiner.named_parameters())
        _load(
            model.refiner,
            expected,
            _read_state(file),
            file,
            Wording("Set mae.model.refiner to match."),
        )


def _network(config: Config, refiner: int) -> PrithviMAE:
    if refiner and not config.norm_pix_loss:
        return RefinedMAE(config, refiner)
    return PrithviMAE(config)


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
        ours = list(expected[key].shape) if key in expected else "nothing"
        theirs = list(stored[key].shape) if key in stored else "nothing"
        if ours != theirs:
            raise KilnlineError(f"{file}: for {key}, expected {ours} but found {theirs}. {fix}")
    module.load_state_dict(stored, strict=False)


def _read_state(file: Path) -> dict[str, torch.Tensor]:
    state: Any
    try:
        if file.suffix.lower() == ".safetensors":
            state = load_file(file)
        else:
            state = torch.load(file, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError):
        state = None
    for wrapper in ("model", "state_dict"):
        if isinstance(state, dict) and wrapper in state:
            state = state[wrapper]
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
    files = {WEIGHTS_FILE: _of_autoencoder(model.state_dict())}
    width = 0
    if isinstance(model, RefinedMAE):
        files[REFINER_FILE] = model.refiner.state_dict()
        width = model.refiner.width
    MODEL.write(folder / CONFIG_FILE, asdict(model.config) | {"refiner": width})
    for name, state in files.items():
        tensors = {key: tensor.cpu().contiguous() for key, tensor in state.items()}
        (folder / name).write_bytes(save(tensors))  # so that a full disk is an OSError


def load_model(folder: Path) -> PrithviMAE:
    stored = MODEL.read(folder / CONFIG_FILE)
    width = stored["refiner"] if stored["format_version"] > 1 else 0  # version 1 has no refiner
    name = WEIGHTS_FILE  # the file being read, for the message
    try:
        model = load(folder)
        if width:
            name = REFINER_FILE
            state = model.state_dict()
            model = RefinedMAE(model.config, width)
            model.load_state_dict(state, strict=False)
            model.refiner.load_state_dict(load_file(folder / name))
        return model.eval()
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise KilnlineError(
            f"{folder}: {name} is damaged or does not fit {CONFIG_FILE} ({reason}). {RESTORE}"
        ) from None
