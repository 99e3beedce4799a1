"""Write a land-cover map of a site, with the probe that an export's labels fitted."""

import argparse
from pathlib import Path

from kilnline.cli.embed import add_model_and_images, image_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_images(parser, "one site's GeoTIFFs, their folder or a manifest")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .tif to write")
    parser.add_argument(
        "--probe", metavar="SITE", help="whose legend to use (the images' own site's)"
    )


def run(arguments: argparse.Namespace) -> None:
    from kilnline.branches.mae.data.published import model_path
    from kilnline.branches.mae.inference.inputs import load_export, site_to_map
    from kilnline.branches.mae.inference.maps import choose_probe, write_land_cover
    from kilnline.branches.mae.probe import read_probes
    from kilnline.engine.devices import pick_device

    folder = model_path(arguments.model)
    out = arguments.out
    model, bands = load_export(folder, pick_device(arguments.device, "--device"))
    probes = read_probes(folder, model.config.embed_dim)
    images = site_to_map(arguments.images, bands, image_options(arguments), out)
    name = choose_probe(probes, arguments.probe, images)
    counts = write_land_cover(model, bands, probes[name], images, out)
    print(f"{out}: land cover from {len(images):,} dates, by the probe of {name}")
    for code, count in counts.most_common():
        what = "only cloud or nodata" if code is None else f"class {code}"
        print(f"{what}: {count:,} pixels ({count / counts.total():.1%})")
