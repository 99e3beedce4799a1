"""Small GeoTIFFs, npz files and models for the mae tests."""

import json

import numpy as np
import rasterio
import torch

from kilnline.branches.mae.data.chips import Geometry
from kilnline.branches.mae.data.settings import DataSettings
from kilnline.branches.mae.prithvi import Config, PrithviMAE
from kilnline.branches.mae.settings import ModelSettings
from kilnline.branches.mae.sources.ingest import ingest
from kilnline.branches.mae.sources.synthetic import landscape
from kilnline.branches.mae.weights import build_model
from kilnline.cli.main import main

DATES = ("2020-03-05", "2020-04-14", "2020-05-24")
NODATA = -9999
SMALL = {"width": 32, "depth": 1, "heads": 2, "decoder_width": 32, "decoder_depth": 1}


_PUBLISHED = {
    **{"num_frames": 4, "patch_size": [1, 8, 8], "in_chans": 6, "mlp_ratio": 4},
    **{"embed_dim": 48, "depth": 2, "num_heads": 3},
    **{"decoder_embed_dim": 16, "decoder_depth": 1, "decoder_num_heads": 2},
    **{"coords_encoding": [], "coords_scale_learn": False, "mask_ratio": 0.75},
}
MEAN = [1087.0, 1342.0, 1433.0, 2734.0, 1958.0, 1363.0]
STD = [2248.0, 2179.0, 2178.0, 1850.0, 1242.0, 1049.0]
WEIGHTS = "Prithvi_EO_V2_300M.pt"
TINY = (
    "branches=[mae]",
    "runtime.progress=false",
    "mae.data={image_size: 8, frames: 2, places: 40}",
    f"mae.model={json.dumps(SMALL)}",
)


def small_model(**changes):
    return build_model(ModelSettings(**SMALL | changes), Geometry(6, 2, 8, 16), seed=0).eval()


def perturbed(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    return model


def write_tiff(file, pixels, *, east=500_000, crs="EPSG:32631", nodata=None, metres=10, **tags):
    """`tags` are attributes of the open file, such as scales and descriptions."""
    file.parent.mkdir(parents=True, exist_ok=True)
    bands, height, width = pixels.shape
    profile = {
        "crs": crs,
        "transform": rasterio.Affine(metres, 0, east, 0, -metres, 5_600_000),
        "nodata": nodata,
        "dtype": pixels.dtype,
    }
    driver = "JP2OpenJPEG" if file.suffix == ".jp2" else "GTiff"
    profile |= {"reversible": True, "quality": 100} if file.suffix == ".jp2" else {}
    with rasterio.open(file, "w", driver, width, height, bands, **profile) as out:
        out.write(pixels)
        for name, value in tags.items():
            setattr(out, name, value)
    return file


def read_tiff(file):
    with rasterio.open(file) as raster:
        return raster.read()


def kilnline(*arguments):
    return main([str(argument) for argument in arguments])


def write_site(folder, *, east=500_000, size=32):
    """Three dates. The second has a cloud and its mask, and the third a strip of nodata."""
    pixels = landscape(3, east, len(DATES), size).pixels
    cloud = np.zeros((1, size, size), np.uint8)
    cloud[:, 3:9, 5:11] = 1
    pixels[1, :, 3:9, 5:11] = 20_000
    pixels[2, 4, :2] = NODATA
    write_tiff(folder / "masks" / f"{DATES[1]}.tif", cloud, east=east)
    for day, image in zip(DATES, pixels, strict=True):
        write_tiff(folder / f"{day}.tif", image, east=east, nodata=NODATA)
    return pixels


def write_npz(file, **changes):
    rng = np.random.default_rng(0)
    arrays = {
        "format_version": "1",
        "pixels": rng.uniform(0, 5000, (10, 6, 2, 8, 8)).astype(np.float32),
        "temporal_coords": rng.integers((2018, 1), (2024, 366), (10, 2, 2)),
        "location_coords": rng.uniform(-60, 60, (10, 2)),
    } | changes
    np.savez_compressed(file, **{key: one for key, one in arrays.items() if one is not None})
    return arrays


def write_published(folder, **changes):
    """Laid out as a Prithvi-EO-2.0 repository, with small random weights."""
    torch.manual_seed(0)
    model = perturbed(PrithviMAE(Config((32, 32), **_PUBLISHED))).eval()
    bands = ["B02", "B03", "B04", "B05", "B06", "B07"]
    config = _PUBLISHED | {"img_size": 32, "bands": bands, "mean": MEAN, "std": STD} | changes
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(
        json.dumps({"architecture": "prithvi_eo_v2_300", "pretrained_cfg": config})
    )
    (folder / "prithvi_mae.py").write_text("raise SystemExit")
    torch.save(model.state_dict(), folder / WEIGHTS)
    return model


def ingested(source, folder, **changes):
    folder.mkdir()
    settings = DataSettings(**{"frames": 2, "image_size": 8, "chip_windows": 2} | changes)
    return ingest(str(source), settings, folder)


def stored_chips(folder):
    """The bytes of both splits' pixels, masks and indexes."""
    return {file.name: file.read_bytes() for file in folder.glob("*.*.*")}
