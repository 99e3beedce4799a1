"""Write a map of a site's features, or an embedding for each image or each chip of an npz."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from kilnline.cli.options import add_device_option

if TYPE_CHECKING:
    from kilnline.branches.mae.inference.inputs import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_images(parser, "GeoTIFFs, folders of them, manifests or npz files")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="a .tif for a map, or else an npz"
    )


def add_model_and_images(parser: argparse.ArgumentParser, images: str) -> None:
    """Add the arguments that `classify` and `reconstruct` take too."""
    parser.add_argument(
        "model", help="an export such as data/mae/export, a run, or a Prithvi folder or Hub name"
    )
    parser.add_argument("images", type=Path, nargs="+", help=images)
    parser.add_argument(
        "--bands", type=_bands, default=(), help="those to read, by name or number: B02,B03,..."
    )
    parser.add_argument("--bands-per-date", type=int, help="for files that stack dates as bands")
    parser.add_argument("--nodata", type=float, help="a missing pixel's value, if undeclared")
    parser.add_argument(
        "--sentinel-offset",
        type=int,
        choices=(0, 1000),
        help="what was added to Sentinel-2 scenes whose pixels do not tell",
    )
    parser.add_argument(
        "--trust-units", action="store_true", help="take images far from the model's statistics"
    )
    add_device_option(parser)


def _bands(text: str) -> tuple[int | str, ...]:
    names = (name.strip() for name in text.strip("[]").split(","))
    return tuple(int(name) if name.isdecimal() else name for name in names)


def image_options(arguments: argparse.Namespace) -> "Options":
    from kilnline.branches.mae.inference.inputs import Options

    return Options(*(getattr(arguments, name) for name in Options._fields))


def run(arguments: argparse.Namespace) -> None:
    from kilnline.branches.mae.data.published import model_path
    from kilnline.branches.mae.inference.embed import embed_to_file
    from kilnline.branches.mae.inference.inputs import load_export, site_to_map
    from kilnline.branches.mae.inference.maps import write_feature_map
    from kilnline.branches.mae.sources.rasters import TIFF_SUFFIXES
    from kilnline.engine.devices import pick_device

    device = pick_device(arguments.device, "--device")
    out = arguments.out
    model, bands = load_export(model_path(arguments.model), device)
    options = image_options(arguments)
    width = model.config.embed_dim
    if out.suffix.lower() in TIFF_SUFFIXES:
        images = site_to_map(arguments.images, bands, options, out)
        grid, blank = write_feature_map(model, bands, images, out)
        print(f"{out}: {width} features from {len(images):,} dates, on {grid}")
        if blank:
            print(f"{blank:,} cells show only cloud or nodata; they are NaN")
        return
    rows = embed_to_file(model, bands, arguments.images, out, options)
    print(f"{out}: {len(rows):,} embeddings of width {width}")
    blank = sum(row.usable_share == 0 for row in rows)
    if blank:
        print(f"{blank:,} of them show only cloud or nodata; their usable_share is 0")
