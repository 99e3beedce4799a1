"""Errors averaged within a type, then over types, with seen and unseen types apart."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from kilnline.branches.physics.data.scene import CANVAS
from kilnline.branches.physics.data.settings import CONTEXTS, HORIZON
from kilnline.branches.physics.geometry.anchors import locate_joints
from kilnline.branches.physics.model.predictor import MODEL
from kilnline.branches.physics.scoring.realism import MEASURES, measure
from kilnline.branches.physics.scoring.trials import BASELINES, Trials
from kilnline.core.errors import listed
from kilnline.scoring.bootstrap import interval, stratified_means
from kilnline.scoring.evaluation import Cell, Chart, Evaluation, Headline, Item, Table
from kilnline.scoring.rounding import decimals_for

_PUBLISHED_FRAME = 15
# For trained and held-out types, from the model card of AlexWortega/moe100m-physics-tinybpe.
_PUBLISHED = {
    "published: moe100m-physics-tinybpe": {"seen": 5.55, "unseen": 6.75},
    "published: LFM2-350M, fine-tuned": {"seen": 0.38, "unseen": 0.93},
}
_EXACT = 0.01  # pixels; a smaller error is rounding, and a ratio to it would mean nothing
_CLEARLY_BETTER = 0.5  # pixels
_LEAST_DRAWN = 1e-4  # pixels; a zero would cost a chart its logarithmic axis


class _Figure(NamedTuple):
    value: float
    margin: float  # half of its 95% interval, or 0 if it has none
    decimals: int

    @property
    def text(self) -> str:
        return f"{self.value:.{self.decimals}f}"


def summarise(
    trials: Trials,
    trained_types: Collection[str],
    long: Trials | None = None,
    notes: Sequence[str] = (),
    beside_published: bool = False,
) -> tuple[Evaluation, dict[str, Any]]:
    """Turn rollouts into an evaluation and its metrics.

    `long` holds longer rollouts of those scenes that have the frames for them. `notes` follow the
    verdict's first sentence. The published models read plain positions, so they belong only
    beside a model that does too.
    """
    rows = _rows_by_type(trials)
    side_of = {name: "seen" if name in trained_types else "unseen" for name in rows}
    sides = {
        side: [rows[name] for name in rows if side_of[name] == side]
        for side in sorted(set(side_of.values()))
    }
    by_type = _errors_by_type(trials)
    by_side = {side: _side_scores(trials, groups) for side, groups in sides.items()}
    ratios = [scores["ratio"] for scores in by_side.values() if scores["ratio"] is not None]
    ratio = float(np.mean(ratios)) if ratios else None
    metrics: dict[str, Any] = {
        "ratio": ratio,
        **by_side,
        "missing_body_frames": trials.missing[MODEL],
        "types_lost": _types_lost(by_type),
        "realism": _realism(long or trials),
    }

    headline = _headline(ratio, by_side)
    sentences = [_verdict(by_side, headline), *notes, _worst(worst_type(trials), by_type)]
    sentences.append(_losses(metrics["types_lost"], HORIZON))
    tables = [_summary(trials, by_side), _type_table(trials, by_type, side_of)]
    if beside_published:
        tables.append(_published_table(trials, by_side))
    tables.append(_realism_table(long or trials, metrics["realism"]))
    charts = [_type_chart(_worst_first(by_type))]
    charts += [_horizon_chart(trials, f"{side} types", groups) for side, groups in sides.items()]
    if long:
        metrics["long"] = _long_scores(long, len(trials.scenes))
        sentences.append(_long_verdict(metrics["long"]))
        tables.append(_long_table(long, metrics["long"]))
        charts.append(_horizon_chart(long, "long rollouts", [*_rows_by_type(long).values()]))
    if trials.missing[MODEL]:
        sentences.append(_missing(trials))
    metrics["by_type"] = by_type

    model_errors = trials.errors.mean(-1)[:, trials.methods.index(MODEL)].tolist()
    evaluation = Evaluation(
        headline=headline,
        verdict=" ".join(filter(None, sentences)),
        tables=tables,
        charts=charts,
        item_metric="error in pixels",
        items=[
            Item(scene.motion_id(), scene.type, error)
            for scene, error in zip(trials.scenes, model_errors, strict=True)
        ],
    )
    return evaluation, metrics


def worst_type(trials: Trials) -> str:
    """Return the type on which the model's error is largest."""
    errors = trials.errors.mean(-1)[:, trials.methods.index(MODEL)]
    rows = _rows_by_type(trials)
    return max(rows, key=lambda name: errors[rows[name]].mean())


def _headline(ratio: float | None, by_side: dict[str, dict[str, Any]]) -> Headline:
    """Return the mean of the sides' ratios, or of their errors if neither has a ratio."""
    figures = [_figure(scores) for scores in _in_headline(by_side)]
    value = float(np.mean([figure.value for figure in figures]))
    decimals = figures[0].decimals
    if len(figures) > 1:
        decimals = decimals_for(value)
        margins = [figure.margin for figure in figures]
        if all(margins):  # the sides share no scene, so their margins add in squares
            margin = math.hypot(*margins) / len(margins)
            decimals = decimals_for(value, value - margin, value + margin)
    name = "error in pixels" if ratio is None else "error over the best baseline's"
    return Headline(name, value, lower_is_better=True, decimals=decimals)


def _in_headline(by_side: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    with_ratio = [scores for scores in by_side.values() if scores["ratio"] is not None]
    return with_ratio or list(by_side.values())


def _figure(scores: dict[str, Any]) -> _Figure:
    """Return the number that stands for some types: their ratio, or else their error in pixels."""
    if scores["ratio"] is None:
        value, low, high = (scores[key][MODEL] for key in ("pixels", "pixels_low", "pixels_high"))
    else:
        value, low, high = (scores[key] for key in ("ratio", "ratio_low", "ratio_high"))
    margin = 0.0 if high is None else (high - low) / 2
    return _Figure(value, margin, decimals_for(value, low, high))


def _rows_by_type(trials: Trials) -> dict[str, np.ndarray]:
    types = np.array([scene.type for scene in trials.scenes])
    return {str(name): np.flatnonzero(types == name) for name in sorted(set(types))}


def _errors_by_type(trials: Trials) -> dict[str, dict[str, float]]:
    """Return each method's mean error, by type."""
    errors = trials.errors.mean(-1)
    rows = _rows_by_type(trials)
    return {name: _by_method(trials, errors[chosen].mean(0)) for name, chosen in rows.items()}


def _worst_first(by_type: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return dict(sorted(by_type.items(), key=lambda pair: -pair[1][MODEL]))


def _by_method(trials: Trials, values: np.ndarray) -> dict[str, float]:
    return dict(zip(trials.methods, values.round(4).tolist(), strict=True))


def _type_mean(values: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Average over scenes within each type and then over types, so that every type counts alike."""
    return np.mean([values[group].mean(0) for group in groups], axis=0)


def _side_scores(trials: Trials, groups: list[np.ndarray]) -> dict[str, Any]:
    """Score these types together. Each of `groups` holds the indices of one type's scenes."""
    errors = trials.errors.mean(-1)
    means = _type_mean(errors, groups)
    draws = stratified_means([errors[group] for group in groups])
    model = trials.methods.index(MODEL)
    baselines = [*map(trials.methods.index, BASELINES)]
    best = means[baselines].min()
    best_drawn = draws[:, baselines].min(1)
    low, high = interval(draws[:, model] / best_drawn.clip(_EXACT))
    # The upper bound would come from draws of scenes on which a baseline is exact.
    is_bounded = interval(best_drawn)[0] >= _EXACT
    bounds = np.array([interval(column) for column in draws.T])
    by_context = _type_mean(trials.errors, groups).T
    by_frame = _type_mean(np.sqrt(trials.squared).mean(2), groups).T
    return {
        "ratio": round(float(means[model] / best), 4) if best >= _EXACT else None,
        "ratio_low": round(low, 4) if is_bounded else None,
        "ratio_high": round(high, 4) if is_bounded else None,
        "best_baseline": trials.methods[baselines[means[baselines].argmin()]],
        "types": len(groups),
        "scenes": sum(map(len, groups)),
        # DVC takes a metric named "error" for a failure to load the file.
        "pixels": _by_method(trials, means),
        "pixels_low": _by_method(trials, bounds[:, 0]),
        "pixels_high": _by_method(trials, bounds[:, 1]),
        "one_step_pixels": _by_method(trials, by_frame[0]),
        f"percent_of_diagonal_at_{_PUBLISHED_FRAME}": _by_method(
            trials, 100 * by_frame[_PUBLISHED_FRAME - 1] / np.hypot(*CANVAS)
        ),
    } | {
        f"pixels_after_{context}_frames": _by_method(trials, values)
        for context, values in zip(trials.contexts, by_context, strict=True)
    }


def _verdict(by_side: dict[str, dict[str, Any]], headline: Headline) -> str:
    averaged = _in_headline(by_side)
    parts = []
    for side, scores in by_side.items():
        noun = "types" if scores["types"] > 1 else "type"
        types = f"{scores['types']} {side} {noun}"
        figure = _figure(scores)
        if scores in averaged:  # rounded as their mean is, so that a reader can check it
            figure = figure._replace(decimals=headline.decimals or 0)
        if scores["ratio"] is None:
            parts.append(f"{figure.text} pixels on {types} ({_exact(scores)})")
        else:
            ratio = f"{figure.text} times the best baseline's"
            parts.append(f"{ratio} on {types} ({_ratio_interval(scores, figure.decimals)})")
    wins = all(scores["ratio"] is not None and scores["ratio"] < 1 for scores in by_side.values())
    outcome = "beats" if wins else "does not beat"
    is_sure = all(_is_surely_below_one(scores) for scores in by_side.values())
    doubt = ", though that could be chance" if wins and not is_sure else ""
    errors = f"its {HORIZON}-frame error is {' and '.join(parts)}"
    verdict = f"The model {outcome} every baseline{doubt}: {errors}."
    if len(averaged) > 1:
        verdict += f" The mean of the two is {headline.text}."
    return verdict


def _is_surely_below_one(scores: dict[str, Any]) -> bool:
    has_interval = scores["scenes"] > 1 and scores["ratio_high"] is not None
    return has_interval and scores["ratio_high"] < 1


def _exact(scores: dict[str, Any]) -> str:
    return f"the {scores['best_baseline']} baseline is exact there, so the ratio is undefined"


def _ratio_interval(scores: dict[str, Any], decimals: int) -> str:
    if scores["scenes"] == 1:
        return "one scene gives no interval"
    if scores["ratio_high"] is None:
        return "no interval, since a baseline is exact on some of the scenes"
    return f"95% interval {scores['ratio_low']:.{decimals}f} to {scores['ratio_high']:.{decimals}f}"


def _worst(name: str, by_type: dict[str, dict[str, float]]) -> str:
    errors = by_type[name]
    baseline = min(errors[method] for method in BASELINES)
    return (
        f"Over {HORIZON} frames, its largest error is on {name}: {errors[MODEL]:.1f} pixels, where "
        f"the best baseline's is {baseline:.1f}."
    )


def _types_lost(by_type: dict[str, dict[str, float]]) -> list[str]:
    return sorted(
        name
        for name, errors in by_type.items()
        if errors[MODEL] - min(errors[method] for method in BASELINES) >= _CLEARLY_BETTER
    )


def _losses(types: list[str], frames: int) -> str:
    start = f"Over {frames} frames, a baseline is better by half a pixel or more on"
    return f"{start} {listed(types)}." if types else ""


def _missing(trials: Trials) -> str:
    total = len(CONTEXTS) * HORIZON * sum(len(scene.bodies) for scene in trials.scenes)
    return (
        f"It gave no usable state for {trials.missing[MODEL]:,} of {total:,} body-frames in the "
        f"{HORIZON}-frame rollouts; those count as bodies that stayed still."
    )


def _long_scores(long: Trials, all_scenes: int) -> dict[str, Any]:
    rows = _rows_by_type(long)
    by_type = _errors_by_type(long)
    return {
        "frames": long.horizon,
        **_side_scores(long, [*rows.values()]),
        "scenes_too_short": all_scenes - len(long.scenes),
        "missing_body_frames": long.missing[MODEL],
        "types_lost": _types_lost(by_type),
        "by_type": by_type,
    }


def _long_verdict(scores: dict[str, Any]) -> str:
    figure = _figure(scores)
    if scores["ratio"] is None:
        found = f"the error is {figure.text} pixels ({_exact(scores)})"
    else:
        found = f"the ratio is {figure.text} ({_ratio_interval(scores, figure.decimals)})"
    if scores["scenes_too_short"]:
        found += f", without {scores['scenes_too_short']:,} scenes that are too short"
    losses = _losses(scores["types_lost"], scores["frames"])
    return f"Over {scores['frames']} frames and all types, {found}. {losses}".strip()


def _type_table(
    trials: Trials, by_type: dict[str, dict[str, float]], side_of: dict[str, str]
) -> Table:
    scenes = _rows_by_type(trials)
    rows: list[list[Cell]] = []
    for name, errors in _worst_first(by_type).items():
        rows.append([name, side_of[name], len(scenes[name]), *errors.values()])
    return Table("Error in pixels by type", ["type", "side", "scenes", *trials.methods], rows)


def _long_table(long: Trials, scores: dict[str, Any]) -> Table:
    rows: list[list[Cell]] = [["all types", *scores["pixels"].values()]]
    for name, errors in _worst_first(scores["by_type"]).items():
        rows.append([name, *errors.values()])
    title = f"Error in pixels over {long.horizon} frames, after {long.contexts[0]} given ones"
    return Table(title, ["type", *long.methods], rows)


def _published_table(trials: Trials, by_side: dict[str, dict[str, Any]]) -> Table:
    key = f"percent_of_diagonal_at_{_PUBLISHED_FRAME}"
    rows: list[list[Cell]] = []
    for method in trials.methods:
        rows.append([method, *(scores[key][method] for scores in by_side.values())])
    for name, published in _PUBLISHED.items():
        rows.append([name, *(published[side] for side in by_side)])
    title = (
        f"Error at frame {_PUBLISHED_FRAME}, in percent of the canvas's diagonal (the published "
        "figures are for other scenes, averaged otherwise)"
    )
    return Table(title, ["method", *(f"{side} types" for side in by_side)], rows)


def _realism(trials: Trials) -> dict[str, dict[str, float | None]]:
    """Measure the rollouts from the first context. Joints are located from all the true frames."""
    methods = [method for method in trials.methods if method not in BASELINES]
    context = trials.contexts[0]
    found = []
    for at, scene in enumerate(trials.scenes):
        truth = scene.states[context : context + trials.horizon]
        tracks = [truth, *(trials.states[method][at][0] for method in methods)]
        given = scene.first(context)
        links = locate_joints(scene)
        found.append([measure(given, links, states) for states in tracks])
    values = np.array(found)  # (scenes, tracks, measures)
    drift = np.abs(values[..., -1:] - values[:, :1, -1:])
    known = np.ma.masked_invalid(np.concatenate([values, drift], axis=-1))
    means = np.ma.stack([known[rows].mean(0) for rows in _rows_by_type(trials).values()]).mean(0)
    rounded = means.round(4) + 0.0  # adding zero turns -0.0 into 0.0
    return {
        name: dict(zip((*MEASURES, "energy_drift"), row, strict=True))
        for name, row in zip(("truth", *methods), rounded.tolist(), strict=True)
    }


def _realism_table(trials: Trials, realism: dict[str, dict[str, float | None]]) -> Table:
    columns = ["method", *(name.replace("_", " ") for name in realism["truth"])]
    rows: list[list[Cell]] = [[name, *values.values()] for name, values in realism.items()]
    return Table(
        f"Overlap, stretch and energy over {trials.horizon} frames, in pixels", columns, rows
    )


def _summary(trials: Trials, by_side: dict[str, dict[str, Any]]) -> Table:
    columns = ["method"]
    rows: list[list[Cell]] = [[method] for method in trials.methods]
    for side, scores in by_side.items():
        columns += [f"{side} types", "95% interval", "one frame ahead"]
        for row, method in zip(rows, trials.methods, strict=True):
            low = scores["pixels_low"][method]
            high = scores["pixels_high"][method]
            bounds = f"{low:.1f} to {high:.1f}" if scores["scenes"] > 1 else None
            row += [scores["pixels"][method], bounds, scores["one_step_pixels"][method]]
    return Table(f"Error in pixels over {HORIZON} frames", columns, rows)


def _type_chart(by_type: dict[str, dict[str, float]]) -> Chart:
    series = {
        MODEL: [scores[MODEL] for scores in by_type.values()],
        "best baseline": [min(scores[name] for name in BASELINES) for scores in by_type.values()],
    }
    return Chart("Error by type", "type", "pixels", list(by_type), series)


def _horizon_chart(trials: Trials, what: str, groups: list[np.ndarray]) -> Chart:
    curves = _type_mean(np.sqrt(trials.squared).mean(2), groups).round(4).clip(_LEAST_DRAWN)
    series = dict(zip(trials.methods, curves.tolist(), strict=True))
    frames = list(range(1, trials.horizon + 1))
    return Chart(f"Error against horizon, {what}", "frames ahead", "pixels", frames, series)
