"""A linear probe (Alain and Bengio, 2016): logistic regression on frozen features."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnline.core.errors import RESTORE, KilnlineError
from kilnline.core.formats import Format

PROBES = Format("kilnline-probes", 1)
PROBES_FILE = "probes.json"
EVERY_SITE = "all sites"  # the one probe of a shared legend
_PENALTIES = (0.3, 0.03, 0.003)  # on the squared weights, beside the mean loss
_FOLDS = 3
_ITERATIONS = 50


class Probe(NamedTuple):
    classes: Tensor  # the labels' own codes
    weight: Tensor  # (features, classes)
    bias: Tensor

    def logits(self, features: Tensor) -> Tensor:
        """Map (features, ...) to (classes, ...)."""
        return (features.movedim(0, -1) @ self.weight + self.bias).movedim(-1, 0)

    def classify(self, features: Tensor) -> Tensor:
        return self.classes[self.logits(features).argmax(0)]


def fit_probe(features: Tensor, labels: Tensor, penalty: float) -> Probe:
    """Fit on (features, pixels). The features are standardised, to be penalised alike."""
    classes, targets = labels.unique(return_inverse=True)
    spread, mean = torch.std_mean(features, 1, correction=0)
    spread = spread.clamp_min(1e-4)
    inputs = (features.T - mean) / spread
    weight = torch.zeros(len(mean), len(classes), requires_grad=True)
    bias = torch.zeros(len(classes), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=8, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = (
            F.cross_entropy(inputs @ weight + bias, targets) + penalty / 2 * weight.square().sum()
        )
        value.backward()
        return value.detach()

    optimizer.step(loss)
    # The standardisation is folded into the weights, so the probe takes features as they come.
    scaled = weight.detach() / spread[:, None]
    return Probe(classes, scaled, bias.detach() - mean @ scaled)


def best_penalty(features: Tensor, labels: Tensor, places: Tensor) -> float:
    """Cross-validate the penalties over whole places, since neighbouring pixels are near copies."""
    folds = places.unique(return_inverse=True)[1] % _FOLDS
    if not folds.any():
        return _PENALTIES[1]

    def correct(penalty: float) -> int:
        count = 0
        for fold in folds.unique():
            held_out = folds == fold
            probe = fit_probe(features[:, ~held_out], labels[~held_out], penalty)
            count += int((probe.classify(features[:, held_out]) == labels[held_out]).sum())
        return count

    return max(_PENALTIES, key=correct)


def write_probes(probes: dict[str, Probe], folder: Path) -> None:
    stored = {
        name: {field: values.tolist() for field, values in probe._asdict().items()}
        for name, probe in probes.items()
    }
    PROBES.write(folder / PROBES_FILE, {"probes": stored})


def read_probes(folder: Path, width: int) -> dict[str, Probe]:
    """Read an export's probes by site, and check that they fit an encoder of this `width`."""
    file = folder / PROBES_FILE
    if not file.is_file():
        raise KilnlineError(
            f"{folder} has no probe. Set mae.evaluate.labels to a folder of SITE.tif label rasters "
            "and run `dvc repro`, which does not train again."
        )
    try:
        probes = {
            name: Probe(*(torch.tensor(stored[field]) for field in Probe._fields))
            for name, stored in PROBES.read(file)["probes"].items()
        }
        for probe in probes.values():
            probe.logits(torch.zeros(width)).view_as(probe.classes)
    except (AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        raise KilnlineError(f"{file} is damaged, or belongs to another model. {RESTORE}") from None
    return probes
