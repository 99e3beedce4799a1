"""The part of the `physics` section that the stages before training read."""

from dataclasses import dataclass, field

from kilnline.config.schema import setting
from kilnline.core.errors import SettingError
from kilnline.core.locations import BUILTIN, check_location
from kilnline.lm.start import StartSettings

BUILT_IN_CODECS = MOTION, FRAMES, KICKS, IMPULSES = "motion", "frames", "kicks", "impulses"
CODEC_FILE = "codec.json"  # beside the tokenizer
CONTEXTS = (4, 61)  # frames given before a scored rollout
HORIZON = 30  # frames predicted
LONG_HORIZON = 120  # from the first context
SCORED_FRAMES = max(CONTEXTS) + HORIZON
_SHORTEST_WINDOW = 256
_OWN_KEYS = {
    "neighbours": (MOTION, KICKS),
    "passes": (IMPULSES,),
    "remember": (IMPULSES,),
    "windows_per_scene": (FRAMES,),
}


@dataclass(frozen=True)
class DataSettings:
    train_per_type: int = setting(100, "the most training scenes of each type", at_least=1)
    val_per_type: int = setting(4, "the most validation scenes of each type", at_least=1)
    random_scenes: int = setting(0, "builtin training scenes that follow no recipe", at_least=0)
    tangled_scenes: int = setting(0, "more such, of pinned and piled bodies", at_least=0)
    frames: int = setting(
        200, "frames to simulate; a file with fewer counts as truncated", at_least=SCORED_FRAMES
    )
    set_aside: tuple[str, ...] = setting((), "more types to keep out of training")
    skip_corrupt: bool = setting(False, "skip and list corrupt scenes instead of stopping")
    seed: int = setting(0, "seeds the simulator and the order of the scenes", at_least=0)
    verify_archives: bool = setting(
        False, "read local archives to their end, and so their checksum"
    )
    scale: float = setting(
        1.0, "pixels in a file's unit of length: 100 for metres", at_least=1e-6, at_most=1e9
    )


@dataclass(frozen=True)
class TokenizerSettings:
    vocab_size: int = setting(512, "the most tokens that the BPE learns", at_least=512)
    neighbours: int = setting(
        4, "motion, kicks: the most things in a line; 0: positions instead", at_least=0, at_most=16
    )
    steps_per_scene: int = setting(150, "about the most examples kept of a scene", at_least=1)
    max_scenes: int | None = setting(None, "scenes that the BPE reads; auto: all", at_least=1)
    codec: str = setting(MOTION, "how scenes become text", plugin_or=BUILT_IN_CODECS)
    passes: int = setting(
        10, "impulses: questions to a contact in a frame", at_least=1, at_most=999
    )
    remember: bool = setting(True, "impulses: start from the last frame's answers")
    windows_per_scene: int = setting(2, "frames or your own: rows cut from a scene", at_least=1)

    def __post_init__(self) -> None:
        for key, owners in _OWN_KEYS.items():
            is_set = getattr(self, key) != getattr(TokenizerSettings, key)
            if is_set and self.codec in BUILT_IN_CODECS and self.codec not in owners:
                raise SettingError(
                    key,
                    f"{self.codec} does not use it. Set codec to {' or '.join(owners)}, or "
                    "remove it.",
                )
        if self.codec == KICKS and not self.neighbours:
            raise SettingError("neighbours", "kicks needs 1 or more. For 0, set codec to motion.")

    @property
    def longest_document(self) -> int:
        """The most tokens in a document, or 0 for a codec whose documents are cut to fit a row."""
        if self.codec == MOTION:
            return 9 * self.neighbours + 22
        if self.codec == KICKS:
            return 12 * self.neighbours + 14
        return 6 if self.codec == IMPULSES else 0


@dataclass(frozen=True)
class TokenizeSettings:
    block_size: int = setting(64, "tokens in a row of whole documents", at_least=2, at_most=2**16)


@dataclass(frozen=True)
class DataStages:
    source: str = setting(
        "builtin", "builtin, a file or folder, or hf://OWNER/NAME[@REVISION]", path=True
    )
    data: DataSettings = field(default_factory=DataSettings)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    tokenize: TokenizeSettings = field(default_factory=TokenizeSettings)
    model: StartSettings = field(default_factory=StartSettings)

    def modules(self) -> dict[str, list[str]]:
        """By stage, the modules and plug-ins that it loads by name."""
        if self.tokenizer.codec in BUILT_IN_CODECS:
            return {}
        return {stage: [self.tokenizer.codec] for stage in ("tokenizer", "tokenize")}

    def __post_init__(self) -> None:
        check_location(self.source, "source")
        if self.source == BUILTIN and self.data.scale != 1:
            raise SettingError("data.scale", "the builtin scenes are in pixels. Set it to 1.")
        longest = self.tokenizer.longest_document
        if self.tokenize.block_size < longest:
            raise SettingError(
                "tokenize.block_size",
                f"a document of the {self.tokenizer.codec} codec takes up to {longest} tokens "
                f"with these settings. Set it to {longest} or more.",
            )
        if self.tokenizer.codec == FRAMES and self.tokenize.block_size < _SHORTEST_WINDOW:
            raise SettingError(
                "tokenize.block_size",
                "the frames codec needs room for a header and a few frames. Set it to 1024, or "
                f"at least to {_SHORTEST_WINDOW}.",
            )
