"""Which files of a Hub data set the ingest stage reads."""

from kilnline.branches.mae.sources.manifests import MANIFEST_SUFFIXES
from kilnline.branches.mae.sources.npz import NPZ_NAME
from kilnline.branches.mae.sources.products import SENTINEL_METADATA, STAC_ITEM_ENDING
from kilnline.branches.mae.sources.rasters import JPEG_2000, TIFF_SUFFIXES
from kilnline.core.errors import KilnlineError
from kilnline.core.hub import dataset_files
from kilnline.core.locations import HubDataset

_ENDINGS = (
    *TIFF_SUFFIXES,
    JPEG_2000,
    *MANIFEST_SUFFIXES,
    SENTINEL_METADATA.lower(),
    STAC_ITEM_ENDING,
)


def hub_files(dataset: HubDataset) -> dict[str, str]:
    """Return the hash of its train.npz, or else those of its images and their metadata."""
    files = dataset_files(dataset)
    if NPZ_NAME in files:
        return {NPZ_NAME: files[NPZ_NAME]}
    images = {name: digest for name, digest in files.items() if name.lower().endswith(_ENDINGS)}
    if not images:
        raise KilnlineError(f"hf://{dataset.name} holds no {NPZ_NAME} or GeoTIFF. Check the name.")
    return images
