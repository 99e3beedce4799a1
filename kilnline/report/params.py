"""A trained model's params as they took effect."""

from collections.abc import Mapping
from typing import Any

from kilnline.lm.settings import ARCHITECTURES, SHAPE_OPTIONS, SIZES, Shape

_EXPERT_KEYS = ("experts", "active_experts", "balance_weight")


def in_effect(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return training.json's params with a language model's real shape, less keys it ignored."""
    model = dict(params.get("model", {}))
    if "architecture" not in model or model.get("size") not in SIZES:
        return dict(params)
    options = model.get("options", {})
    if model["architecture"] not in ARCHITECTURES:  # a plug-in
        return {**params, "model": {"architecture": model["architecture"], "options": options}}
    for key, option, size in zip(Shape._fields, SHAPE_OPTIONS, SIZES[model["size"]], strict=True):
        model[key] = options.get(option, model.get(key) or size)
    ignored = ["checkpoint", "lora_rank"]
    if model["architecture"] != "moe":
        ignored += _EXPERT_KEYS
    return {**params, "model": {key: model[key] for key in model if key not in ignored}}
