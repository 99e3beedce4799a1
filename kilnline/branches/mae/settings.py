"""The `mae` section of params.yaml."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kilnline.branches.mae.data.settings import DataStages, StartSettings
from kilnline.config.schema import setting
from kilnline.core.errors import SettingError
from kilnline.core.locations import check_location
from kilnline.engine.settings import TrainSettings
from kilnline.export.settings import ExportSettings


class MaeShape(NamedTuple):
    width: int
    depth: int
    heads: int
    patch_size: int
    decoder_width: int = 512
    decoder_depth: int = 8
    decoder_heads: int = 16


SIZES = {
    "reduced": MaeShape(128, 3, 4, 4, 128, 2, 4),
    "tiny": MaeShape(192, 12, 3, 16),
    "100M": MaeShape(768, 12, 12, 16),
    "300M": MaeShape(1024, 24, 16, 16),
    "600M": MaeShape(1280, 32, 16, 14),
}


@dataclass(frozen=True)
class ModelSettings(StartSettings):
    size: Literal["reduced", "tiny", "100M", "300M", "600M"] = setting(
        "reduced", "a named shape", replaces=MaeShape._fields
    )
    width: int | None = setting(None, "encoder width; auto: from size", at_least=16)
    depth: int | None = setting(None, "encoder blocks; auto: from size", at_least=1)
    heads: int | None = setting(None, "encoder heads; auto: from size", at_least=1)
    patch_size: int | None = setting(None, "side of a patch; auto: from size", at_least=1)
    decoder_width: int | None = setting(None, "auto: from size", at_least=16)
    decoder_depth: int | None = setting(None, "auto: from size", at_least=1)
    decoder_heads: int | None = setting(None, "auto: from size", at_least=1)
    patch_frames: int = setting(1, "dates in a patch; 1 with the time encoding", at_least=1)
    coordinates: tuple[Literal["time", "location"], ...] = setting(
        ("time", "location"), "the encodings to add, each with a learned scale"
    )
    mask_ratio: float = setting(0.75, "share of the patches that is hidden", above=0, below=1)
    norm_pix_loss: bool = setting(
        False, "normalise each target patch; then no refiner or root loss"
    )
    refiner: int = setting(0, "width of a network that corrects the pixels; 0: none", at_least=0)

    @property
    def shape(self) -> MaeShape:
        named = SIZES[self.size]
        return MaeShape(*(getattr(self, name) or getattr(named, name) for name in MaeShape._fields))

    def __post_init__(self) -> None:
        super().__post_init__()
        for part in ("", "decoder_"):
            width = getattr(self.shape, f"{part}width")
            heads = getattr(self.shape, f"{part}heads")
            if width % 16 or width % heads:
                raise SettingError(
                    f"{part}width", f"is {width}. Use a multiple of 16 and of the {heads} heads."
                )
        if self.patch_frames > 1 and "time" in self.coordinates:
            raise SettingError(
                "patch_frames",
                "a patch needs one date. Set it to 1, or drop time from coordinates.",
            )


@dataclass(frozen=True)
class MaeTrainSettings(TrainSettings):
    coordinate_dropout: float = setting(
        0.1, "chance that a row loses its time, and that it loses its location", at_least=0, below=1
    )
    flips: bool = setting(True, "mirror and turn windows at random")
    jitter: float = setting(0.0, "spread of random band gains and offsets", at_least=0, at_most=1)
    loss: Literal["squared", "root"] = setting(
        "squared", "root: of each date's mean square, so that missed clouds weigh less"
    )
    cloud_share: float = setting(
        0.4, "rows in which a refiner fills a cloud and not patches", at_least=0, at_most=1
    )


@dataclass(frozen=True)
class EvaluateSettings:
    masks: int = setting(2, "fixed masks scored on each validation window", at_least=1)
    pictures: int = setting(4, "places to draw, from the best to the worst", at_least=0)
    true_colour: tuple[int, ...] = setting((3, 2, 1), "red, green and blue band", at_least=1)
    peak: float = setting(10_000.0, "the pixel value of reflectance 1, for PSNR", above=0)
    cloud_dates: int = setting(200, "clear held-out dates to paste clouds on", at_least=0)
    labels: str | None = setting(
        None, "a folder of SITE.tif label rasters, for the probe", path=True
    )
    legend: Literal["site", "shared"] = setting(
        "site", "a probe for each site's codes, or one for all"
    )
    few_labels: int = setting(10, "pixels a class in the probe with few labels", at_least=1)
    metrics: tuple[str, ...] = setting((), "functions that give extra scores", plugin_or=())

    def __post_init__(self) -> None:
        check_location(self.labels, "labels", hub=False)


@dataclass(frozen=True)
class Settings(DataStages):
    model: ModelSettings = field(default_factory=ModelSettings)
    train: MaeTrainSettings = field(default_factory=MaeTrainSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    export: ExportSettings = field(default_factory=ExportSettings)

    def modules(self) -> dict[str, list[str]]:
        return {"train": self.train.modules(), "evaluate": [*self.evaluate.metrics]}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.export.require_support("prithvi")
        self._check_colours()
        if not self.model.checkpoint:  # a published one brings its own shape
            patch = (self.model.patch_frames, self.model.shape.patch_size)
            check_patches(self.data.frames, self.data.image_size, patch, self.model.mask_ratio)

    def _check_colours(self) -> None:
        bands = self.data.channels
        colours = self.evaluate.true_colour
        if len(colours) != 3 or max(colours) > bands:
            raise SettingError("evaluate.true_colour", f"give three bands from 1 to {bands}.")


def check_patches(
    frames: int, size: int, patch: Sequence[int], mask_ratio: float, branch: str = ""
) -> None:
    """Refuse a window that patches do not fit. `patch` holds their dates and their side."""
    depth, side = patch[:2]
    if size % side:
        raise SettingError(
            f"{branch}data.image_size", f"is {size}. Use a multiple of the patch size, {side}."
        )
    if frames % depth:
        raise SettingError(
            f"{branch}data.frames", f"use a multiple of model.patch_frames, {depth}."
        )
    patches = frames // depth * (size // side) ** 2
    if not 0 < int(patches * (1 - mask_ratio)) < patches:
        raise SettingError(
            f"{branch}model.mask_ratio",
            f"{mask_ratio} must show some of a window's {patches} patches and hide others. "
            "Change it, or raise data.image_size.",
        )
