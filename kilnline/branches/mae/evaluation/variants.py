"""The models that are scored side by side, so that a score shows which part earned it."""

import torch

from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.refined import RefinedMAE


def variants(model: PrithviMAE) -> dict[str, PrithviMAE]:
    """Return the model and an untrained one by key, and each without its refiner if it has one."""
    fresh = _untrained(model)
    if not isinstance(model, RefinedMAE):
        return {"model": model, "untrained": fresh}
    return {
        "model": model,
        "without_refiner": _autoencoder(model),
        "untrained": fresh,
        "untrained_without_refiner": _autoencoder(fresh),
    }


def variant_names(model: PrithviMAE, **other_uses: str) -> dict[str, str]:
    """Name the variants for a table. `other_uses` are further rows, right below the model's."""
    if not isinstance(model, RefinedMAE):
        return {"model": "model", **other_uses, "untrained": "untrained model"}
    return {
        "model": "autoencoder with refiner",
        **other_uses,
        "without_refiner": "autoencoder alone",
        "untrained": "untrained with refiner",
        "untrained_without_refiner": "untrained alone",
    }


def _untrained(model: PrithviMAE) -> PrithviMAE:
    """Return a model of the same shape with seeded random weights."""
    torch.manual_seed(0)
    if isinstance(model, RefinedMAE):
        fresh: PrithviMAE = RefinedMAE(model.config, model.refiner.width)
    else:
        fresh = PrithviMAE(model.config)
    return fresh.to(model.encoder.cls_token.device).eval()


def _autoencoder(model: PrithviMAE) -> PrithviMAE:
    """Return the model without its refiner. The two share their weights."""
    with torch.device("meta"):
        alone = PrithviMAE(model.config)
    alone.encoder = model.encoder
    alone.decoder = model.decoder
    return alone.eval()
