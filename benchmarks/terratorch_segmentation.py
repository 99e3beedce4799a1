"""Fine-tune an export's encoder for land cover in terratorch, beside random initial weights.

It runs in an environment of its own (Python 3.12, `pip install terratorch==1.2.13`), without
kilnline:

    python benchmarks/terratorch_segmentation.py EXPORT SITE LABELS.tif --out maps

SITE holds YYYY-MM-DD.tif images in the export's bands and units, and may have masks/ of the same
names. LABELS.tif is on their grid, with 0 for no label. The labels are split like a chessboard:
one colour trains, and the other is scored.
"""

import argparse
import json
import logging
import os
import tempfile
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import lightning
import numpy as np
import rasterio
import torch
from safetensors.torch import load_file
from terratorch.tasks import SemanticSegmentationTask
from terratorch.tasks.tiled_inference import tiled_inference
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

SEEDS = (0, 1, 2)
STEPS = 300
BATCH_SIZE = 16
RATE = 1e-3
SQUARE = 32  # pixels along a side of the chessboard's squares
LEAST_CLEAR = 0.5  # of an image, for its date to be used
IGNORED = -1
ENCODER_KEYS = (
    "img_size",
    "patch_size",
    "embed_dim",
    "depth",
    "num_heads",
    "mlp_ratio",
    "coords_encoding",
    "coords_scale_learn",
)


class Site(NamedTuple):
    pixels: Tensor  # (bands, dates, height, width), standardised
    time: Tensor  # (dates, 2): year, and day of the year from 1
    location: Tensor  # latitude, longitude


def read_site(folder: Path, export: Path, most_dates: int) -> Site:
    """Read the clearest dates, standardised as in pretraining. Cloud and nodata become 0."""
    statistics = json.loads((export / "band_statistics.json").read_text())
    mean = np.array(statistics["mean"])[:, None, None]
    std = np.array(statistics["std"])[:, None, None]
    images = {}
    clear_shares = {}
    for file in sorted(folder.glob("????-??-??.tif")):
        with rasterio.open(file) as raster:
            pixels = raster.read(masked=True)
            longitude, latitude = raster.lnglat()
        is_clear = ~np.ma.getmaskarray(pixels).any(0)
        mask = folder / "masks" / file.name
        if mask.exists():
            with rasterio.open(mask) as raster:
                is_clear &= raster.read(1) == 0
        if is_clear.mean() >= LEAST_CLEAR:
            day = date.fromisoformat(file.stem)
            images[day] = np.where(is_clear, (pixels.data - mean) / std, 0)
            clear_shares[day] = is_clear.mean()
    if not images:
        raise SystemExit(f"{folder} has no YYYY-MM-DD.tif that is at least half clear.")
    days = sorted(sorted(images, key=clear_shares.get, reverse=True)[:most_dates])
    return Site(
        torch.tensor(np.stack([images[day] for day in days], 1)).float(),
        torch.tensor([[day.year, day.timetuple().tm_yday] for day in days]).float(),
        torch.tensor([latitude, longitude]),
    )


class Crops(Dataset):
    """Windows around random labelled pixels, flipped at random, in terratorch's batch format."""

    def __init__(self, site: Site, targets: Tensor, size: int, seed: int) -> None:
        self.site = site
        self.targets = targets
        self.size = size
        self.seed = seed
        self.labelled = (targets != IGNORED).nonzero().numpy()

    def __len__(self) -> int:
        return STEPS * BATCH_SIZE

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        rng = np.random.default_rng([self.seed, index])
        corner = rng.choice(self.labelled) - rng.integers(self.size, size=2)
        top, left = corner.clip(0, np.subtract(self.targets.shape, self.size))
        window = (..., slice(top, top + self.size), slice(left, left + self.size))
        flipped = [axis for axis in (-2, -1) if rng.random() < 0.5]
        return {
            "image": self.site.pixels[window].flip(flipped),
            "mask": self.targets[window].flip(flipped),
            "temporal_coords": self.site.time,
            "location_coords": self.site.location,
        }


def build_task(
    config: dict[str, Any], dates: int, classes: int, checkpoint: Path | None
) -> SemanticSegmentationTask:
    """Build terratorch's task. Without a checkpoint, the encoder starts from random weights."""
    bands = list(range(config["in_chans"]))
    model_args = {
        # Any Prithvi name serves, since the export's config replaces its shape.
        "backbone": "prithvi_eo_v2_tiny_tl",
        **{f"backbone_{key}": config[key] for key in ENCODER_KEYS},
        "backbone_num_frames": dates,
        "backbone_bands": bands,
        "backbone_pretrained_bands": bands,
        "backbone_pretrained": checkpoint is not None,
        "backbone_ckpt_path": checkpoint,
        "necks": [
            {"name": "SelectIndices", "indices": [-1]},
            {"name": "ReshapeTokensToImage", "effective_time_dim": dates},
        ],
        "decoder": "FCNDecoder",
        "decoder_channels": 64,
        "decoder_num_convs": 2,  # each doubles the resolution
        "num_classes": classes,
    }
    task = SemanticSegmentationTask(
        model_args, "EncoderDecoderFactory", ignore_index=IGNORED, optimizer="AdamW", lr=RATE
    )
    if checkpoint:
        # terratorch only warns of weights that it did not load.
        exported = torch.load(checkpoint)
        for name, weight in task.model.encoder.named_parameters():
            if not torch.equal(weight, exported[f"encoder.{name}"]):
                raise SystemExit(f"terratorch did not load {name} from the export.")
    return task


def fine_tune(task: SemanticSegmentationTask, crops: Crops) -> None:
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        limit_val_batches=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task, DataLoader(crops, BATCH_SIZE))


@torch.no_grad()
def classify(task: SemanticSegmentationTask, site: Site, size: int) -> np.ndarray:
    """Return each pixel's class number, from windows that overlap by half."""
    task.eval()

    def logits(windows: Tensor) -> Tensor:
        coordinates = {"temporal_coords": site.time[None], "location_coords": site.location[None]}
        return task(windows, **coordinates).output

    tiled = tiled_inference(logits, site.pixels[None], crop=size, stride=size // 2, delta=1)
    return tiled[0].argmax(0).numpy()


def accuracy_and_mean_iou(guess: np.ndarray, truth: np.ndarray) -> tuple[float, float]:
    overlaps = [
        ((guess == code) & (truth == code)).sum() / ((guess == code) | (truth == code)).sum()
        for code in np.unique(truth)
    ]
    return float((guess == truth).mean()), float(np.mean(overlaps))


def print_row(name: str, scores: list[tuple[float, float]]) -> None:
    cells = [", ".join(f"{score:.3f}" for score in column) for column in zip(*scores, strict=True)]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("export", "site", "labels"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the maps")
    arguments = parser.parse_args()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    config = json.loads((arguments.export / "config.json").read_text())
    size = config["img_size"][0]
    site = read_site(arguments.site, arguments.export, config["num_frames"])
    with rasterio.open(arguments.labels) as raster:
        codes = raster.read(1, masked=True).filled(0)
        profile = raster.meta | {"nodata": 0}
    if codes.shape != site.pixels.shape[-2:]:
        raise SystemExit(f"{arguments.labels} is not on the images' grid. Warp it to that.")

    rows, columns = np.indices(codes.shape) // SQUARE
    is_training = (codes != 0) & ((rows + columns) % 2 == 0)
    is_scored = (codes != 0) & ~is_training
    classes, counts = np.unique(codes[is_training], return_counts=True)
    targets = torch.tensor(np.where(is_training, np.searchsorted(classes, codes), IGNORED))
    truth = codes[is_scored]
    print(f"{len(site.time)} dates. Labelled pixels by code, in training and scored:")
    for code in np.unique(codes[codes != 0]):
        print(f"  {code}: {(codes[is_training] == code).sum()} and {(truth == code).sum()}")
    print("| start | accuracy, by seed | mean IoU, by seed |\n|---|---|---|")

    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, "export.pt")  # terratorch reads no safetensors
        torch.save(load_file(arguments.export / "model.safetensors"), checkpoint)
        for start, weights in (("export", checkpoint), ("random", None)):
            scores = []
            for seed in SEEDS:
                torch.manual_seed(seed)
                task = build_task(config, len(site.time), len(classes), weights)
                fine_tune(task, Crops(site, targets, size, seed))
                land_cover = classes[classify(task, site, size)]
                scores.append(accuracy_and_mean_iou(land_cover[is_scored], truth))
                file = arguments.out / f"{arguments.labels.stem}-{start}-{seed}.tif"
                with rasterio.open(file, "w", **profile) as raster:
                    raster.write(land_cover, 1)
            print_row(start, scores)
    commonest = np.full_like(truth, classes[counts.argmax()])
    print_row("commonest class", [accuracy_and_mean_iou(commonest, truth)])


if __name__ == "__main__":
    main()
