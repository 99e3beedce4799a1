"""The masked autoencoder's encoder as ONNX, checked in onnxruntime against torch."""

from pathlib import Path

import numpy as np
import torch

from kilnline.export.checks import Check, passed, write_checks
from kilnline.export.onnx_tracing import open_session, trace_to_file
from kilnline.mae.model.prithvi import Config, Encoder

ONNX_FILE = "encoder.onnx"
_LIMIT = 1e-3


def export_encoder(encoder: Encoder, folder: Path) -> None:
    """The batch size is free. Frames and image size are those of training."""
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
    """Seeded, and the rows after the first have no coordinates in turn."""
    rng, frames = np.random.default_rng(rows), config.num_frames
    time = rng.integers((2015, 1), (2026, 366), (rows, frames, 2)).astype(float)
    location = rng.uniform((-90, -180), (90, 180), (rows, 2))
    time[1:2], location[2:3] = np.nan, np.nan
    coordinates = {"time": time, "location": location}
    arrays = {"pixels": rng.standard_normal((rows, config.in_chans, frames, *config.img_size))}
    arrays |= {name: one for name, one in coordinates.items() if name in config.coords_encoding}
    return {name: torch.from_numpy(array).float() for name, array in arrays.items()}
