"""The part of the `mae` section that the stages before training read."""

from dataclasses import dataclass, field

from kilnline.config.schema import NoSettings, setting
from kilnline.core.errors import SettingError
from kilnline.core.locations import BUILTIN, check_location

BUILTIN_BANDS = 6


@dataclass(frozen=True)
class DataSettings:
    channels: int = setting(BUILTIN_BANDS, "bands that the model sees", at_least=1, at_most=1024)
    bands: tuple[int | str, ...] = setting((), "GeoTIFFs: those to read, by name or number from 1")
    bands_per_date: int | None = setting(None, "GeoTIFFs that stack dates as bands", at_least=1)
    frames: int = setting(4, "dates that the model sees at once", at_least=1, at_most=256)
    image_size: int = setting(224, "side of the window that it sees", at_least=2, at_most=2048)
    chip_windows: int = setting(1, "side of a stored chip, in windows", at_least=1, at_most=16)
    validation_share: float = setting(0.2, "share of the places held out", above=0, at_most=0.5)
    seed: int = setting(0, "seeds the split and the builtin landscapes", at_least=0)
    places: int = setting(800, "builtin: landscapes to make", at_least=2)
    manifest: str | None = setting(None, "GeoTIFFs: a CSV; auto: one in the folder", path=True)
    min_usable: float = setting(0.5, "GeoTIFFs: least clear share of a chip", above=0, at_most=1)
    nodata: float | None = setting(None, "a missing pixel's value, where files declare none")
    sentinel_offset: int | None = setting(
        None, "Sentinel-2: 0 or 1000, as added to scenes whose pixels do not tell"
    )
    format_version: str = setting("1", "npz: the format_version that the file must hold")
    pixel_metres: float = setting(30.0, "npz: pixel size, to find chips that overlap", above=0)

    def __post_init__(self) -> None:
        check_location(self.manifest, "manifest", hub=False)
        if self.sentinel_offset not in (None, 0, 1000):
            raise SettingError("sentinel_offset", "give 1000 if it was added, or 0 if it was not.")
        if len(self.bands) not in (0, self.channels):
            raise SettingError(
                "channels", f"is {self.channels}. Set it to {len(self.bands)}, as many as `bands`."
            )


@dataclass(frozen=True)
class TokenizerSettings:
    mean: tuple[float, ...] = setting((), "of each band; empty: measured on the training chips")
    std: tuple[float, ...] = setting((), "of each band; empty: measured likewise", above=0)


@dataclass(frozen=True, kw_only=True)
class StartSettings:
    """The part of `model` that the tokenizer stage reads: a published model has band statistics."""

    checkpoint: str | None = setting(
        None,
        "weights to start from: an export, a run, a Prithvi folder or Hub name, or a file",
        path="model",
    )

    def __post_init__(self) -> None:
        check_location(
            (self.checkpoint or "").removeprefix("hf://") or None, "checkpoint", hub=False
        )


@dataclass(frozen=True)
class DataStages:
    source: str = setting(
        BUILTIN,
        "builtin, a train.npz, a folder of GeoTIFFs, their manifest, or hf://OWNER/NAME[@REVISION]",
        path=True,
    )
    data: DataSettings = field(default_factory=DataSettings)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    tokenize: NoSettings = field(default_factory=NoSettings)
    model: StartSettings = field(default_factory=StartSettings)

    def modules(self) -> dict[str, list[str]]:
        """By stage, the modules and plug-ins that it loads by name."""
        return {}

    def __post_init__(self) -> None:
        check_location(self.source, "source")
        bands = self.data.channels
        if self.source == BUILTIN and bands != BUILTIN_BANDS:
            raise SettingError("data.channels", f"builtin has {BUILTIN_BANDS} bands. Set it so.")
        for name in ("mean", "std"):
            given = len(getattr(self.tokenizer, name))
            if given not in (0, bands):
                raise SettingError(
                    f"tokenizer.{name}", f"has {given} values. Give one for each of {bands} bands."
                )
