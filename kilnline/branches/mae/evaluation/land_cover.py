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
from kilnline.branches.mae.sources.labels import NO_LABEL, label_files, read_labels
from kilnline.branches.mae.sources.rasters import Area, Grid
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
_FEW_DRAWS, _MOST_PIXELS, _MOST_PLACES, _MOST_CLASSES = 5, 8192, 512, 255
_MOST_SITES_LISTED, _DRAWN = 30, 6

Features = Callable[[Chip], Tensor]  # (features, height, width)


class Place(NamedTuple):
    chip: Chip
    labels: Tensor  # (height, width)


class Scored(NamedTuple):
    """A held-out place."""

    legend: str
    place: Place
    counts: np.ndarray  # (budgets, methods, right | true | predicted, the legend's classes)
    maps: list[Tensor]  # by method, with many labels


def score_land_cover(
    model: PrithviMAE,
    data: Path,
    bands: Bands,
    labels: Path,
    settings: EvaluateSettings,
    folder: Path,
) -> Section:
    """Also stores the pretrained encoder's probes, fitted on many labels, in `folder`."""
    torch.manual_seed(0)
    untrained = PrithviMAE(model.config).to(model.encoder.cls_token.device).eval()
    scored, probes = [], {}
    for legend, (training, held_out) in _labelled_places(data, labels, settings.legend).items():
        methods = [_encoded(model), _encoded(untrained), _raw_bands(training + held_out)]
        fitted, commonest = _fit(methods, training, settings.few_labels)
        probes[legend] = fitted[0][-1]
        classes = _classes(training + held_out)
        if len(classes) > _MOST_CLASSES:
            raise KilnlineError(
                f"{labels}: {legend} has {len(classes):,} different values. Give land-cover "
                f"classes, at most {_MOST_CLASSES}, and not parcel numbers or measurements."
            )
        scored += [_score(legend, one, classes, methods, fitted, commonest) for one in held_out]
    if not scored:
        raise KilnlineError(
            f"{labels}: no site has labels on both training and held-out ground. Label more, raise "
            "mae.data.validation_share, or set mae.evaluate.legend to shared if the sites' codes "
            "mean the same."
        )
    write_probes(probes, folder)
    by_legend = defaultdict(list)
    for one in scored:
        by_legend[one.legend].append(one)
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
    """The training and the held-out places of each set of sites that share their codes."""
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
    if lacking := [name for name, sides in found.items() if not all(sides)]:
        print(
            f"not scored, for want of labels on training or held-out ground: {listed(lacking)}",
            file=sys.stderr,
        )
    return {
        name: tuple([own[at] for at in evenly(len(own), _MOST_PLACES)] for own in sides)
        for name, sides in found.items()
        if sides[0]
    }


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
    """Every band of each pixel on every date of its site, with its gaps interpolated in time.

    Sites that share a probe need equally many dates, so those with fewer repeat some.
    """
    days: dict[str, set[float]] = defaultdict(set)
    for chip, _ in places:
        days[chip.site] |= set(elapsed_days(chip.time).tolist())
    most = max(map(len, days.values()))

    def features(chip: Chip) -> Tensor:
        wanted, own = sorted(days[chip.site]), elapsed_days(chip.time)
        series = [from_other_dates(chip.pixels, chip.usable, own, day)[1] for day in wanted]
        repeated = [series[at * len(series) // most] for at in range(most)]
        return torch.from_numpy(np.concatenate(repeated)).nan_to_num()

    return features


def _fit(methods: list[Features], places: list[Place], few: int) -> tuple[list[list[Probe]], int]:
    """By method, a probe for each draw of few labels and one for many; and the commonest class.

    Every method gets the same pixels, and its own penalty where there are enough to choose one.
    """
    rng = np.random.default_rng(0)
    codes = torch.cat([place.labels.flatten() for place in places]).numpy()
    classes, counts = np.unique(codes[codes != NO_LABEL], return_counts=True)
    members = [np.flatnonzero(codes == code) for code in classes]
    draws = [
        np.concatenate([rng.choice(own, min(few, len(own)), replace=False) for own in members])
        for _ in range(_FEW_DRAWS)
    ]
    draws.append(rng.permutation(np.concatenate(members))[:_MOST_PIXELS])
    wanted = np.unique(np.concatenate(draws))
    starts = np.cumsum([0, *(place.labels.numel() for place in places)])
    owners = np.searchsorted(starts, wanted, "right") - 1
    labels, fitted = torch.from_numpy(codes[wanted]), []
    *few_rows, many = (np.searchsorted(wanted, draw) for draw in draws)
    for method in methods:
        features = torch.cat(
            [
                method(places[at].chip).flatten(1)[:, wanted[owners == at] - starts[at]]
                for at in np.unique(owners)
            ],
            1,
        )
        penalty = best_penalty(features[:, many], labels[many], torch.from_numpy(owners[many]))
        plans = [*((rows, 1 / len(rows)) for rows in few_rows), (many, penalty)]
        fitted.append([fit_probe(features[:, rows], labels[rows], own) for rows, own in plans])
    return fitted, int(classes[counts.argmax()])


def _score(
    legend: str,
    place: Place,
    classes: Tensor,
    methods: list[Features],
    fitted: list[list[Probe]],
    commonest: int,
) -> Scored:
    maps = []
    for method, probes in zip(methods, fitted, strict=True):
        features = method(place.chip)
        maps.append(torch.stack([probe.classify(features) for probe in probes]))
    maps.append(torch.full_like(maps[0], commonest))
    known = place.labels != NO_LABEL
    guesses, truth = torch.stack(maps)[..., known], place.labels[known]
    by_class = []
    for code in classes:
        predicted, true = torch.broadcast_tensors(guesses == code, truth == code)
        by_class.append(
            torch.stack([one.sum(-1) for one in (predicted & true, true, predicted)], -1)
        )
    counts = torch.stack(by_class, -1).double().numpy()
    by_budget = np.stack([counts[:, :-1].mean(1), counts[:, -1]])
    return Scored(legend, place, by_budget, [one[-1].clone() for one in maps])


def accuracy_and_iou(counts: np.ndarray) -> np.ndarray:
    """From (..., right | true | predicted, classes). Only true classes count in the mean IoU."""
    right, true, predicted = np.moveaxis(counts, -2, 0)
    overlaps = np.divide(right, true + predicted - right, out=np.zeros_like(right), where=true > 0)
    return np.stack([right.sum(-1) / true.sum(-1), overlaps.sum(-1) / (true > 0).sum(-1)], -1)


def _metrics(scored: list[Scored]) -> dict[str, Any]:
    """Places are pooled and resampled whole. The same code in two legends is two classes."""
    sizes = {one.legend: one.counts.shape[-1] for one in scored}
    ends = dict(zip(sizes, np.cumsum([*sizes.values()]), strict=True))
    counts = np.zeros((len(scored), *scored[0].counts.shape[:-1], sum(sizes.values())))
    for row, one in zip(counts, scored, strict=True):
        row[..., : ends[one.legend]][..., -sizes[one.legend] :] = one.counts
    scores = accuracy_and_iou(counts.sum(0))  # (budgets, methods, 2)
    means = resampled_means(counts.reshape(len(scored), -1))
    resampled = accuracy_and_iou(means.reshape(-1, *counts.shape[1:]))

    def figures(values: np.ndarray, draws: np.ndarray) -> dict[str, float | None]:
        found: dict[str, float | None] = {}
        for at, name in enumerate(("accuracy", "mean_iou")):
            low, high = interval(draws[:, at]) if len(scored) > 1 else (None, None)
            found |= {name: float(values[at]), f"{name}_low": low, f"{name}_high": high}
        return found

    metrics: dict[str, Any] = {"places": len(scored)}
    for budget, own, draws in zip(_BUDGETS, scores, resampled.swapaxes(0, 1), strict=True):
        best = 1 + int(own[1:, 1].argmax())
        metrics[budget] = {key: figures(own[at], draws[:, at]) for at, key in enumerate(_METHODS)}
        metrics[budget]["best_baseline"] = [*_METHODS][best]
        metrics[budget]["lead"] = figures(own[0] - own[best], draws[:, 0] - draws[:, best])
    return metrics


def _range(figures: dict[str, Any], name: str) -> str | None:
    low, high = figures[f"{name}_low"], figures[f"{name}_high"]
    return None if low is None else f"{low:.2f} to {high:.2f}"


def _cells(figures: dict[str, Any]) -> list[Any]:
    names = ("accuracy", "mean_iou")
    return [cell for name in names for cell in (round(figures[name], 3), _range(figures, name))]


_COLUMNS = ["labelled pixels", "features", "accuracy", "95% interval", "mean IoU", "95% interval"]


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
    """The most fully labelled places of each site."""
    ranked = [
        (rank, one)
        for own in by_legend.values()
        for rank, one in enumerate(
            sorted(own, key=lambda one: -int((one.place.labels != NO_LABEL).sum()))
        )
    ]
    columns = []
    for _, (legend, (chip, labels), _, maps) in sorted(ranked, key=lambda pair: pair[0])[:_DRAWN]:
        gaps = np.broadcast_to(~chip.usable[:, None], chip.pixels.shape)
        median = np.ma.median(np.ma.array(chip.pixels, float, mask=gaps), 0).filled(0)[None]
        seen = np.asarray(chip.usable.any(0))[None]
        (image,) = true_colour(median, median, seen, bands, settings.true_colour)
        codes = torch.stack([labels, *maps[:-1]]).numpy()
        # The probe's classes first, so that they have the colours of `classify`'s maps.
        classes = dict.fromkeys(
            [*probes[legend].classes.tolist(), *_classes([Place(chip, labels)]).tolist()]
        )
        columns.append((chip.site[-20:], [image, *class_colours(codes, [*classes])]))
    save_sheet(
        ["median image", "labels", *[*_METHODS.values()][:-1]], columns, folder / "land-cover.png"
    )
    title = "Land cover of held-out places, by probes fitted on many labels. White has no label."
    return Picture(title, "land-cover.png")
