"""A masked autoencoder's export: weights, config, band statistics and the network's source."""

import shutil
from pathlib import Path

from kilnline.core.export_settings import ExportSettings
from kilnline.engine.devices import pick_device
from kilnline.export.folder import copy_files, describe_export, read_export
from kilnline.export.mae_onnx import export_encoder
from kilnline.mae.encoding.bands import Bands, read_bands
from kilnline.mae.model import prithvi
from kilnline.mae.model.weights import load_model

_ABOUT = (
    "A masked autoencoder for dated satellite images, with the architecture and state-dict keys of "
    "Prithvi-EO-2.0. prithvi.py is its whole source, and needs only torch and safetensors."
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
(same,) = session.run(None, {one.name: inputs[one.name].numpy() for one in session.get_inputs()})
print(abs(same - features.numpy()).max())
"""


def export_mae(folder: Path, data: Path, settings: ExportSettings) -> None:
    copy_files(data / "model", folder)
    copy_files(data / "tokenizer", folder)
    shutil.copyfile(prithvi.__file__, folder / "prithvi.py")
    usage = _USAGE
    if "onnx" in settings.formats:
        export_encoder(load_model(folder).encoder, folder)
        usage += _ONNX_USAGE
    describe_export(folder, "mae", data, about=_ABOUT, usage=usage)


def load_export(folder: Path) -> tuple[prithvi.PrithviMAE, Bands]:
    """With this package's own network: the folder's copy of the source is never run."""
    read_export(folder, "mae")
    return load_model(folder).to(pick_device()), read_bands(folder)
