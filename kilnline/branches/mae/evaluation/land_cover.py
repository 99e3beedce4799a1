"""What frozen features are worth: a linear probe on held-out ground, beside simpler features."""

import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kilnline.branches.mae.data.bands import Bands
from kilnline.branches.mae.data.chips import DATASET, SPLITS, Chip, Chips
from kilnline.branches.mae.evaluation.pictures import class_colours, save_sheet, true_colour
from kilnline.branches.mae.evaluation.section import Section, evenly, interval_text
from kilnline.branches.mae.features import at_pixels, chip_features
from kilnline.branches.mae.prithvi import PrithviMAE
from kilnline.branches.mae.probe import EVERY_SITE, Probe, best_penalty, fit_probe, write_probes
from kilnline.branches.mae.settings import EvaluateSettings
from kilnline.branches.mae.sources.grids import Area, Grid
from kilnline.branches.mae.sources.labels import NO_LABEL, label_files, read_labels
from kilnline.branches.mae.timelines import elapsed_days, from_other_dates
from kilnline.core.errors import KilnlineError, listed
from kilnline.core.formats import MANIFEST_FILE
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Picture, Table

_METHODS = {
    "model": "pretrained encoder",
    "untrained": "untrained encoder",
    "raw_bands": "raw bands",
    "commonest_class": "commonest class",
}
_BUDGETS = ("few", "many")
_FEW_DRAWS = 5  # the score with few labels is the mean over this many draws of them
_MOST_PIXELS = 8192  # the budget called "many"
_MOST_PLACES = 512
_MOST_CLASSES = 255
_MOST_SITES_LISTED = 30
_DRAWN = 6
_COLUMNS = ["labelled pixels", "features", "accuracy", "95% interval", "mean IoU", "95% interval"]

Features = Callable[[Chip], Tensor]  # (features, height, width)


class Place(NamedTuple):
    chip: Chip
    labels: Tensor  # (height, width)


class Scored(NamedTuple):
    """A held-out place, with how each method classified it."""

    legend: str
    place: Place
    counts: np.ndarray  # (budgets, methods, right | true | predicted, the legend's classes)
    maps: list[Tensor]  # by method, with many labels


def score_land_cover(
    model: PrithviMAE,
    untrained: PrithviMAE,
    data: Path,
    bands: Bands,
    labels: Path,
    settings: EvaluateSettings,
    folder: Path,
) -> Section:
    """Fit and score a probe for each method, and store the pretrained encoder's in `folder`."""
    scored = []
    probes = {}
    for legend, (training, held_out) in _labelled_places(data, labels, settings.legend).items():
        methods = [_encoded(model), _encoded(untrained), _raw_bands(training + held_out)]
        fitted, commonest = _fit(methods, training, settings.few_labels)
        probes[legend] = fitted[0][-1]  # the model's, with many labels
        classes = _classes(training + held_out)
        if len(classes) > _MOST_CLASSES:
            raise KilnlineError(
                f"{labels}: {legend} has {len(classes):,} different values. Give land-cover "
                f"classes, at most {_MOST_CLASSES}, and not parcel numbers or measurements."
            )
        scored += [_score(legend, place, classes, methods, fitted, commonest) for place in held_out]
    if not scored:
        raise KilnlineError(
            f"{labels}: no site has labels on both training and held-out ground. Label more, raise "
            "mae.data.validation_share, or set mae.evaluate.legend to shared if the sites' codes "
            "mean the same."
        )
    write_probes(probes, folder)
    by_legend = defaultdict(list)
    for result in scored:
        by_legend[result.legend].append(result)
    metrics = _metrics(scored)
    by_site = {legend: _metrics(own) for legend, own in by_legend.items()}
    names = {"few": f"{settings.few_labels} a class", "many": f"up to {_MOST_PIXELS:,}"}
    tables = [_table(metrics, names)]
    if 1 < len(by_site) <= _MOST_SITES_LISTED:
        tables.append(_site_table(by_site, names))
        metrics |= {"sites": by_site}
    pictures = [_draw(by_legend, probes, bands, settings, folder)] if settings.pictures else []
    return Section(metrics, _verdict(metrics), tables, pictures)


def _labelled_places(data: Path, labels: Path, legend: str) -> dict[str, tuple[list[Place], ...]]:
    """Return the training and the held-out places of each set of sites that share their codes."""
    grids = DATASET.read(data / "dataset" / MANIFEST_FILE).get("grids")
    if not grids:
        raise KilnlineError(
            "mae.evaluate.labels needs chips that this release cut from GeoTIFFs. Set mae.source "
            "to a folder of them and run `dvc repro`, or remove the labels."
        )
    files = label_files(labels, grids)
    names = {site: EVERY_SITE if legend == "shared" else site for site in files}
    found: dict[str, tuple[list[Place], ...]] = {name: ([], []) for name in names.values()}
    for side, split in enumerate(SPLITS):
        by_site = defaultdict(list)
        for chip in Chips(data / "tokens", split):
            by_site[chip.site].append(chip)
        for site, file in files.items():
            areas = [Area(*chip.corner, *chip.usable.shape[1:]) for chip in by_site[site]]
            read = read_labels(file, Grid.restored(grids[site]), areas)
            for chip, codes in zip(by_site[site], read, strict=True):
                codes[~chip.usable.any(0)] = NO_LABEL
                if (codes != NO_LABEL).any():
                    found[names[site]][side].append(Place(chip, torch.from_numpy(codes)))
    lacking = [name for name, sides in found.items() if not all(sides)]
    if lacking:
        print(
            f"not scored, for want of labels on training or held-out ground: {listed(lacking)}",
            file=sys.stderr,
        )
    return {
        name: (_at_most(training), _at_most(held_out))
        for name, (training, held_out) in found.items()
        if training
    }


def _at_most(places: list[Place]) -> list[Place]:
    return [places[index] for index in evenly(len(places), _MOST_PLACES)]


def _classes(places: list[Place]) -> Tensor:
    codes = torch.cat([place.labels.unique() for place in places]).unique()
    return codes[codes != NO_LABEL]


def _encoded(model: PrithviMAE) -> Features:
    def features(chip: Chip) -> Tensor:
        height, width = chip.usable.shape[1:]
        pixels = at_pixels(chip_features(model, chip), model.config.patch_size[1])
        return pixels[:, :height, :width].nan_to_num()

    return features


def _raw_bands(places: list[Place]) -> Features:
    """Describe a pixel by its bands on every date of its site, with gaps interpolated in time.

    Sites that share a probe need equally many dates, so those with fewer repeat some.
    """
    days: dict[str, set[float]] = defaultdict(set)
    for chip, _ in places:
        days[chip.site] |= set(elapsed_days(chip.time).tolist())
    most = max(map(len, days.values()))

    def features(chip: Chip) -> Tensor:
        wanted = sorted(days[chip.site])
        own = elapsed_days(chip.time)
        series = [from_other_dates(chip.pixels, chip.usable, own, day)[1] for day in wanted]
        repeated = [series[index * len(series) // most] for index in range(most)]
        return torch.from_numpy(np.concatenate(repeated)).nan_to_num()

    return features


def _fit(methods: list[Features], places: list[Place], few: int) -> tuple[list[list[Probe]], int]:
    """Fit each method's probes: one for each draw of `few` labels a class, and last one for many.

    Every method gets the same pixels, and its own penalty where there are enough to choose one.
    The commonest class is returned too.
    """
    # The pixels of all places are numbered in one run.
    codes = torch.cat([place.labels.flatten() for place in places]).numpy()
    starts = np.cumsum([0, *(place.labels.numel() for place in places)])
    classes, counts = np.unique(codes[codes != NO_LABEL], return_counts=True)
    draws = _draw_pixels(codes, classes, few)

    # Features are kept only for the pixels that some draw wants.
    wanted = np.unique(np.concatenate(draws))
    owners = np.searchsorted(starts, wanted, "right") - 1
    labels = torch.from_numpy(codes[wanted])
    *few_rows, many = (np.searchsorted(wanted, draw) for draw in draws)
    fitted = []
    for method in methods:
        by_place = []
        for owner in np.unique(owners):
            pixels = wanted[owners == owner] - starts[owner]
            by_place.append(method(places[owner].chip).flatten(1)[:, pixels])
        features = torch.cat(by_place, 1)
        probes = [fit_probe(features[:, rows], labels[rows], 1 / len(rows)) for rows in few_rows]
        penalty = best_penalty(features[:, many], labels[many], torch.from_numpy(owners[many]))
        probes.append(fit_probe(features[:, many], labels[many], penalty))
        fitted.append(probes)
    return fitted, int(classes[counts.argmax()])


def _draw_pixels(codes: np.ndarray, classes: np.ndarray, few: int) -> list[np.ndarray]:
    """Draw labelled pixels: several times `few` of each class, and last many of any class."""
    rng = np.random.default_rng(0)
    members = [np.flatnonzero(codes == code) for code in classes]
    draws = []
    for _ in range(_FEW_DRAWS):
        by_class = [rng.choice(pixels, min(few, len(pixels)), replace=False) for pixels in members]
        draws.append(np.concatenate(by_class))
    draws.append(rng.permutation(np.concatenate(members))[:_MOST_PIXELS])
    return draws


def _score(
    legend: str,
    place: Place,
    classes: Tensor,
    methods: list[Features],
    fitted: list[list[Probe]],
    commonest: int,
) -> Scored:
    maps = []  # by method: (probes, height, width)
    for method, probes in zip(methods, fitted, strict=True):
        features = method(place.chip)
        maps.append(torch.stack([probe.classify(features) for probe in probes]))
    maps.append(torch.full_like(maps[0], commonest))

    known = place.labels != NO_LABEL
    guesses = torch.stack(maps)[..., known]
    truth = place.labels[known]
    by_class = []
    for code in classes:
        predicted, true = torch.broadcast_tensors(guesses == code, truth == code)
        right = predicted & true
        by_class.append(torch.stack([right.sum(-1), true.sum(-1), predicted.sum(-1)], -1))
    counts = torch.stack(by_class, -1).double().numpy()  # (methods, probes, 3, classes)
    with_few = counts[:, :-1].mean(1)
    with_many = counts[:, -1]
    last_maps = [by_probe[-1].clone() for by_probe in maps]
    return Scored(legend, place, np.stack([with_few, with_many]), last_maps)


def accuracy_and_iou(counts: np.ndarray) -> np.ndarray:
    """Turn (..., right | true | predicted, classes) into (..., accuracy | mean IoU).

    Only classes that truly occur count in the mean IoU.
    """
    right, true, predicted = np.moveaxis(counts, -2, 0)
    overlaps = np.divide(right, true + predicted - right, out=np.zeros_like(right), where=true > 0)
    return np.stack([right.sum(-1) / true.sum(-1), overlaps.sum(-1) / (true > 0).sum(-1)], -1)


def _metrics(scored: list[Scored]) -> dict[str, Any]:
    """Score the places together, with intervals from resampling them whole."""
    counts = _pooled_counts(scored)
    scores = accuracy_and_iou(counts.sum(0))  # (budgets, methods, 2)
    means = resampled_means(counts.reshape(len(scored), -1))
    resampled = accuracy_and_iou(means.reshape(-1, *counts.shape[1:]))

    def figures(values: np.ndarray, draws: np.ndarray) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        for index, name in enumerate(("accuracy", "mean_iou")):
            low, high = interval(draws[:, index]) if len(scored) > 1 else (None, None)
            found |= {name: float(values[index]), f"{name}_low": low, f"{name}_high": high}
        return found

    metrics: dict[str, Any] = {"places": len(scored)}
    for budget, own, draws in zip(_BUDGETS, scores, resampled.swapaxes(0, 1), strict=True):
        metrics[budget] = {
            key: figures(own[method], draws[:, method]) for method, key in enumerate(_METHODS)
        }
        best = 1 + int(own[1:, 1].argmax())  # the baseline with the highest mean IoU
        metrics[budget]["best_baseline"] = list(_METHODS)[best]
        metrics[budget]["lead"] = figures(own[0] - own[best], draws[:, 0] - draws[:, best])
    return metrics


def _pooled_counts(scored: list[Scored]) -> np.ndarray:
    """Stack the places' counts. Each legend has its own classes, whatever codes they share."""
    columns = {}
    total = 0
    for result in scored:
        if result.legend not in columns:
            classes = result.counts.shape[-1]
            columns[result.legend] = slice(total, total + classes)
            total += classes
    counts = np.zeros((len(scored), *scored[0].counts.shape[:-1], total))
    for row, result in zip(counts, scored, strict=True):
        row[..., columns[result.legend]] = result.counts
    return counts


def _range(figures: dict[str, Any], name: str) -> str | None:
    low = figures[f"{name}_low"]
    high = figures[f"{name}_high"]
    return None if low is None else f"{low:.2f} to {high:.2f}"


def _cells(figures: dict[str, Any]) -> list[Any]:
    names = ("accuracy", "mean_iou")
    return [cell for name in names for cell in (round(figures[name], 3), _range(figures, name))]


def _table(metrics: dict[str, Any], budgets: dict[str, str]) -> Table:
    rows = [
        [labels, name, *_cells(metrics[budget][key])]
        for budget, labels in budgets.items()
        for key, name in _METHODS.items()
    ]
    return Table(
        f"Land cover by a linear probe, on {metrics['places']} held-out places", _COLUMNS, rows
    )


def _site_table(by_site: dict[str, dict[str, Any]], budgets: dict[str, str]) -> Table:
    rows = [
        [site, own["places"], *row]
        for site, own in by_site.items()
        for row in _table(own, budgets).rows
    ]
    return Table("Land cover by site", ["site", "places", *_COLUMNS], rows)


def _verdict(metrics: dict[str, Any]) -> str:
    parts = []
    for budget in _BUDGETS:
        own = metrics[budget]
        lead = own["lead"]
        parts.append(
            f"{own['model']['mean_iou']:.2f} with {budget} labels, {lead['mean_iou']:+.2f}"
            f"{interval_text(lead['mean_iou_low'], lead['mean_iou_high'])} beside the "
            f"{_METHODS[own['best_baseline']]}"
        )
    return f"A linear probe on its features has a mean IoU of {', and '.join(parts)}."


def _draw(
    by_legend: dict[str, list[Scored]],
    probes: dict[str, Probe],
    bands: Bands,
    settings: EvaluateSettings,
    folder: Path,
) -> Picture:
    """Draw the most fully labelled places, taking the sites in turn."""
    ranked: list[tuple[int, Scored]] = []
    for results in by_legend.values():
        ranked += enumerate(sorted(results, key=_labelled_pixels, reverse=True))
    ranked.sort(key=lambda pair: pair[0])

    columns = []
    for _, result in ranked[:_DRAWN]:
        chip, labels = result.place
        gaps = np.broadcast_to(~chip.usable[:, None], chip.pixels.shape)
        median = np.ma.median(np.ma.array(chip.pixels, float, mask=gaps), 0).filled(0)[None]
        seen = np.asarray(chip.usable.any(0))[None]
        (image,) = true_colour(median, median, seen, bands, settings.true_colour)
        codes = torch.stack([labels, *result.maps[:-1]]).numpy()
        # The probe's classes come first, so that they have the colours of `classify`'s maps.
        classes = probes[result.legend].classes.tolist()
        classes += [code for code in _classes([result.place]).tolist() if code not in classes]
        columns.append((chip.site[-20:], [image, *class_colours(codes, classes)]))
    rows = ["median image", "labels", *list(_METHODS.values())[:-1]]
    save_sheet(rows, columns, folder / "land-cover.png")
    title = "Land cover of held-out places, by probes fitted on many labels. White has no label."
    return Picture(title, "land-cover.png")


def _labelled_pixels(result: Scored) -> int:
    return int((result.place.labels != NO_LABEL).sum())
