"""A masked autoencoder's export: weights, band statistics, its source, and the encoder as ONNX."""

import shutil
from pathlib import Path

import numpy as np
import torch

from kilnline.branches.mae import prithvi, refiner
from kilnline.branches.mae.data.places import lineage_of_run
from kilnline.branches.mae.prithvi import Config, Encoder
from kilnline.branches.mae.probe import PROBES_FILE
from kilnline.branches.mae.weights import REFINER_FILE, load_model
from kilnline.export.checks import Check, passed, write_checks
from kilnline.export.folder import copy_files, describe_export
from kilnline.export.onnx_tracing import open_session, trace_to_file
from kilnline.export.settings import ExportSettings

ONNX_FILE = "encoder.onnx"
_LIMIT = 1e-3  # on the difference between ONNX and torch, as a share of the largest feature
_ABOUT = (
    "A masked autoencoder for dated satellite images, with the architecture and state-dict keys of "
    "Prithvi-EO-2.0. prithvi.py is its whole source, and needs only torch and safetensors."
)
_ABOUT_REFINER = (
    " A small second network, in refiner.py and refiner.safetensors, corrects the decoder's pixels."
    " The headline score includes it. Features, and other programs that load model.safetensors,"
    " use the autoencoder alone."
)
_USAGE = """
import json
import torch
import prithvi

model = prithvi.load(".")
bands = json.load(open("band_statistics.json"))
mean, std = (torch.tensor(bands[key]).view(-1, 1, 1, 1) for key in ("mean", "std"))
config = model.config
# Your images go here: (batch, bands, dates, height, width), in the training data's units.
images = mean + std * torch.randn(1, config.in_chans, config.num_frames, *config.img_size)
time = torch.tensor([[[2024.0, 100.0 + 10 * at] for at in range(config.num_frames)]])  # year, day
location = torch.tensor([[50.8, 3.0]])  # latitude, longitude
with torch.no_grad():
    features = model.encoder((images - mean) / std, time, location)
embedding = features[:, 1:].mean(1)
print(embedding.shape)
"""
_ONNX_USAGE = """
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

inputs = {"pixels": (images - mean) / std, "time": time, "location": location}
session = onnxruntime.InferenceSession("encoder.onnx")
(same,) = session.run(None, {arg.name: inputs[arg.name].numpy() for arg in session.get_inputs()})
print(abs(same - features.numpy()).max())
"""


def export_mae(folder: Path, data: Path, settings: ExportSettings) -> None:
    copy_files(data / "model", folder)
    copy_files(data / "tokenizer", folder)
    shutil.copyfile(prithvi.__file__, folder / "prithvi.py")
    lineage_of_run(data).write(folder)
    about = _ABOUT
    usage = _USAGE
    if (folder / REFINER_FILE).exists():
        shutil.copyfile(refiner.__file__, folder / "refiner.py")
        about += _ABOUT_REFINER
    probes = data / "evaluation" / PROBES_FILE
    if probes.exists():
        shutil.copyfile(probes, folder / PROBES_FILE)
    if "onnx" in settings.formats:
        export_encoder(load_model(folder).encoder, folder)
        usage += _ONNX_USAGE
    describe_export(folder, "mae", data, about=about, usage=usage, task="image-feature-extraction")


def export_encoder(encoder: Encoder, folder: Path) -> None:
    """Write the encoder as ONNX. Its batch size is free, but its window is that of training."""
    inputs = _inputs(encoder.config, 2)
    batch = torch.export.Dim("batch")
    trace_to_file(
        encoder,
        folder / ONNX_FILE,
        kwargs=inputs,
        output_names=["features"],
        dynamic_shapes={name: {0: batch} for name in inputs},
    )
    write_checks(folder, [check_encoder(encoder, folder / ONNX_FILE)])


def check_encoder(encoder: Encoder, file: Path) -> Check:
    session = open_session(file)
    errors = []
    for rows in (1, 3):
        inputs = _inputs(encoder.config, rows)
        (found,) = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        with torch.no_grad():
            expected = encoder(**inputs).numpy()
        errors.append(np.abs(found - expected).max() / np.abs(expected).max())
    measure = "largest difference, as a share of the largest feature"
    return passed(file, "onnxruntime", measure, float(np.max(errors)), _LIMIT)


def _inputs(config: Config, rows: int) -> dict[str, torch.Tensor]:
    """Draw seeded inputs. The second row has no time, and the third has no location."""
    rng = np.random.default_rng(rows)
    frames = config.num_frames
    time = rng.integers((2015, 1), (2026, 366), (rows, frames, 2)).astype(float)
    location = rng.uniform((-90, -180), (90, 180), (rows, 2))
    time[1:2] = np.nan
    location[2:3] = np.nan
    arrays = {"pixels": rng.standard_normal((rows, config.in_chans, frames, *config.img_size))}
    if "time" in config.coords_encoding:
        arrays["time"] = time
    if "location" in config.coords_encoding:
        arrays["location"] = location
    return {name: torch.from_numpy(array).float() for name, array in arrays.items()}
