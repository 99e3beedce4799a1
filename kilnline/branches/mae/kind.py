"""The mae kind: a Prithvi masked autoencoder on satellite time series."""

from kilnline.branches.mae import stages
from kilnline.branches.mae.cost import masked_cost, with_refiner
from kilnline.branches.mae.settings import Settings
from kilnline.core.locations import BUILTIN, HubDataset, local_path
from kilnline.engine.cost import Cost
from kilnline.project.branch import Branch, Kind, Stages, UrlList
from kilnline.report.stage import report

_TERMS = {
    "masked MSE": "The mean squared error of the pixels that were hidden from the model, in "
    "standardised units. Always guessing a band's mean scores about 1.",
    "autoencoder": "The autoencoder is the Prithvi model, whose encoder gives the features. The "
    "refiner is a small second network that corrects its pixels. The headline includes both.",
    "untrained": "The same model with random weights. What it scores is not owed to training.",
    "band mean": "Guesses each band's mean over the training images.",
    "visible dates' mean": "Guesses the mean of the same pixel on the dates that show it.",
    "spatial interpolation": "Guesses from the visible pixels of the same date, with more "
    "weight on the nearer ones.",
    "the refiner's blending": "The interpolation that a refiner starts from. It has no weights.",
}


def _expected_cost(branch: Branch[Settings], number_bytes: int) -> Cost | None:
    data = branch.settings.data
    model = branch.settings.model
    start = local_path(model.checkpoint)
    has_own_shape = start and (start.is_file() or (start / "prithvi.py").is_file())
    if model.checkpoint and not has_own_shape:
        return None  # a published model brings its shape, which only loading it would show
    side = model.shape.patch_size
    patches = data.frames // model.patch_frames * (data.image_size // side) ** 2
    patch_values = data.channels * model.patch_frames * side**2
    recomputes = branch.settings.train.activation_checkpointing
    cost = masked_cost(
        model.shape, patches, patch_values, model.mask_ratio, number_bytes, recomputes=recomputes
    )
    return with_refiner(cost, model.refiner, data.channels, data.frames, data.image_size)


def _further_folders(settings: Settings) -> dict[str, tuple[str, ...]]:
    """A manifest may list images elsewhere, and a single image has its masks beside it."""
    if local_path(settings.source) is None:
        return {}
    from kilnline.branches.mae.sources.reach import ENDINGS, further_folders

    return dict.fromkeys(further_folders(settings.source, settings.data.manifest), ENDINGS)


def _url_list(settings: Settings) -> UrlList | None:
    """A manifest may list the URLs of cloud-optimised GeoTIFFs."""
    if settings.source == BUILTIN:
        return None
    from kilnline.branches.mae.sources.reach import urls_in_manifest

    found = urls_in_manifest(settings.source, settings.data.manifest)
    return UrlList(*found) if found else None


def _hub_files(dataset: HubDataset, name: str, settings: Settings) -> dict[str, str]:
    from kilnline.branches.mae.sources.remote import hub_files

    return hub_files(dataset)


KIND = Kind(
    name="mae",
    settings=Settings,
    stages=Stages(
        stages.ingest,
        stages.tokenizer,
        stages.tokenize,
        stages.train,
        stages.evaluate,
        stages.export,
        report,
    ),
    terms=_TERMS,
    borrowed={"tokenizer": ("model.checkpoint",)},  # a published model has band statistics
    cost=_expected_cost,
    takes_bare_weights=True,
    further_folders=_further_folders,
    hub_files=_hub_files,
    url_list=_url_list,
)
