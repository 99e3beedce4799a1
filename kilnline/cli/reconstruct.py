"""Fill the cloudy, masked and missing pixels of GeoTIFFs."""

import argparse
from pathlib import Path

from kilnline.cli.embed import add_model_and_images, image_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_images(parser, "GeoTIFFs, folders of them or manifests")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        help="a folder, to fill every image; or a .tif, to fill the first with the others' help",
    )
    parser.add_argument("--mask", type=Path, help="the first image's mask; not 0 means fill")
    parser.add_argument(
        "--widen",
        type=int,
        metavar="PIXELS",
        help="grow each gap by exactly this much (default: over the cloud that its mask missed)",
    )


def run(arguments: argparse.Namespace) -> None:
    from kilnline.branches.mae.data.published import model_path
    from kilnline.branches.mae.inference.inputs import given_images, load_export
    from kilnline.branches.mae.inference.reconstruct import reconstruct
    from kilnline.engine.devices import pick_device

    device = pick_device(arguments.device, "--device")
    model, bands = load_export(model_path(arguments.model), device)
    images = given_images(arguments.images, bands, image_options(arguments), arguments.mask)
    for file, counts in reconstruct(model, bands, images, arguments.out, arguments.widen):
        line = f"{file}: filled {counts['filled']:,} pixels"
        if counts["rim"]:
            line += f", {counts['rim']:,} of them outside the mask"
        if counts["unfilled"]:
            line += f"; left {counts['unfilled']:,} as they were, as no date given is clear nearby"
        print(line, flush=True)
