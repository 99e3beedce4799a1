"""A language model's `model` and `train` sections."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from kilnline.config.schema import setting
from kilnline.core.errors import SettingError
from kilnline.core.locations import local_path, model_location
from kilnline.core.packages import has_extra, install_advice
from kilnline.core.plugins import is_plugin
from kilnline.engine.settings import TrainSettings
from kilnline.lm.start import StartSettings

# Each is a module of lm/architectures, with the `model_type` of its transformers config.
ARCHITECTURES = {
    "llama": "llama",
    "mamba": "mamba2",
    "moe": "qwen3_moe",
    "gru": "kilnline_gru",
    "conv": "kilnline_conv",
}
PLUGIN_KEY = "kilnline_plugin"  # in the config of a model that a plug-in built
SAMPLED = "sampled"  # a value of `train.loss`
HF_ENGINE = "kilnline.lm.hf_engine"
# transformers' names for the fields of Shape.
SHAPE_OPTIONS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class LmTrainSettings(TrainSettings):
    engine: Literal["ours", "hf"] = setting("ours", "hf: transformers.Trainer, same batches")
    loss: str = setting(
        "cross_entropy",
        "sampled: among 512 tokens, which is quicker; a plug-in gets (logits, targets)",
        plugin_or=("cross_entropy", SAMPLED),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine == "hf" and not has_extra("hf"):
            raise SettingError("engine", f"hf needs a package. {install_advice('hf')}")
        if self.engine == "hf" and is_plugin(self.loss):
            raise SettingError("loss", "the hf engine takes no plug-in. Set train.engine to ours.")

    @property
    def applied_loss(self) -> str:
        """The loss to train with. The hf engine works out all logits, so it never samples."""
        return "cross_entropy" if self.engine == "hf" else self.loss

    def modules(self) -> list[str]:
        names = super().modules()
        if self.engine == "hf":
            names.append(HF_ENGINE)
        if is_plugin(self.loss):
            names.append(self.loss)
        return names


class Shape(NamedTuple):
    hidden: int
    mlp: int
    layers: int
    heads: int


SIZES = {
    "tiny": Shape(128, 384, 3, 4),
    "small": Shape(256, 1024, 4, 4),
    "current": Shape(512, 2048, 8, 4),
    "medium": Shape(768, 3072, 12, 6),
}


@dataclass(frozen=True)
class LmSettings(StartSettings):
    architecture: str = setting(
        "llama", "a plug-in gets `options`, and no other key", plugin_or=tuple(ARCHITECTURES)
    )
    size: Literal["tiny", "small", "current", "medium"] = setting(
        "tiny", "a named shape", replaces=Shape._fields
    )
    hidden: int | None = setting(None, "width; auto: from size", at_least=8)
    mlp: int | None = setting(None, "MLP width, shared by a token's active experts", at_least=8)
    layers: int | None = setting(None, "depth; auto: from size", at_least=1)
    heads: int | None = setting(None, "attention heads; auto: from size", at_least=1)
    experts: int = setting(8, "experts in each MoE layer", at_least=2)
    active_experts: int = setting(2, "experts that each token is routed to", at_least=1)
    balance_weight: float = setting(0.01, "weight of each MoE layer's balance loss", at_least=0)
    init: Literal["default", "orthogonal", "bigram"] = setting(
        "default", "initial weights; bigram: fitted to pairs of tokens in the training text"
    )
    options: dict[str, Any] = setting({}, "keys of the transformers config, or a plug-in's own")
    lora_rank: int = setting(0, "rank of a checkpoint's LoRA; 0: train every weight", at_least=0)

    @property
    def shape(self) -> Shape:
        """The sizes that count: an option before its key, and a key before `size`."""
        named = SIZES[self.size]
        sizes = []
        for field, option in zip(Shape._fields, SHAPE_OPTIONS, strict=True):
            from_keys = getattr(self, field) or getattr(named, field)
            sizes.append(self.options.get(option, from_keys))
        return Shape(*sizes)

    @property
    def starts_from_bigrams(self) -> bool:
        """The fit needs a new, built-in model whose embeddings and head are two tables."""
        is_ours = not (self.checkpoint or is_plugin(self.architecture))
        return self.init == "bigram" and is_ours and not self.options.get("tie_word_embeddings")

    def modules(self, kind: str) -> list[str]:
        """List the modules and plug-ins that building and running the model loads by name."""
        names = _architectures_of(self.checkpoint, kind) if self.checkpoint else [self.architecture]
        return [name if is_plugin(name) else f"kilnline.lm.architectures.{name}" for name in names]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank and not self.checkpoint:
            raise SettingError("lora_rank", "LoRA adapts trained weights. Set checkpoint, or 0.")
        if self.lora_rank and not has_extra("lora"):
            raise SettingError("lora_rank", f"LoRA needs a package. {install_advice('lora')}")
        if is_plugin(self.architecture):
            if taken := sorted({"vocab_size", "block_size"} & set(self.options)):
                raise SettingError(f"options.{taken[0]}", "the pipeline passes it. Remove it.")
            return
        for key, size in zip(SHAPE_OPTIONS, self.shape, strict=True):
            if type(size) is not int or size < 1:
                raise SettingError(f"options.{key}", f"found {size!r}. Give a whole number.")
        shape = self.shape
        if shape.hidden % (2 * shape.heads):
            raise SettingError(
                "hidden",
                f"{shape.hidden} does not give each of {shape.heads} heads an even width. "
                f"Use a multiple of {2 * shape.heads}.",
            )
        if self.architecture == "moe" and shape.hidden % 8:
            raise SettingError("hidden", f"moe cannot use {shape.hidden}. Use a multiple of 8.")
        if self.active_experts > self.experts:
            raise SettingError(
                "active_experts", f"is more than experts ({self.experts}). Lower it."
            )


def family_of(config: Any) -> str:
    """Return the architecture's name in params, or else in transformers, from a config's dict."""
    names = {kind: name for name, kind in ARCHITECTURES.items()}
    model_type = config.get("model_type")
    return config.get(PLUGIN_KEY) or names.get(model_type, str(model_type))


def _architectures_of(checkpoint: str, kind: str) -> list[str]:
    """Name the checkpoint's architecture. One that is not at hand may be any built-in one."""
    if folder := local_path(model_location(checkpoint, kind)):
        with suppress(OSError, ValueError, AttributeError):
            config = json.loads((folder / "config.json").read_bytes())
            family = family_of(config)
            has_own_class = is_plugin(family) and "auto_map" in config
            return [family] if has_own_class or family in ARCHITECTURES else []
    return list(ARCHITECTURES)
