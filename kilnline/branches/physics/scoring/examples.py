"""Rollouts as plain data, for the report's player and for animations."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from kilnline.branches.physics.data.scene import CANVAS, POSE, STATIC, Scene, is_round, segment_ends
from kilnline.branches.physics.geometry.anchors import locate_joints
from kilnline.branches.physics.model.predictor import MODEL
from kilnline.branches.physics.scoring.summary import worst_type
from kilnline.branches.physics.scoring.trials import BASELINES, Trials, true_states

Track = tuple[np.ndarray, float | None]  # poses, and their error if it is known
_LEEWAY = 100  # pixels


def typical_and_worst(
    trials: Trials, long: Trials | None, trained_types: Collection[str]
) -> list[dict[str, Any]]:
    """Pick each type's median and worst rollout: long ones, if its scenes allow that.

    The player opens on the worst rollout of the type that the verdict names.
    """
    worst = worst_type(trials)
    long_types = {scene.type for scene in long.scenes} if long else set()
    examples = []
    for name in sorted({scene.type for scene in trials.scenes}):
        source = long if long and name in long_types else trials
        errors = source.errors[:, source.methods.index(MODEL)]
        scenes = [at for at, scene in enumerate(source.scenes) if scene.type == name]
        cases = [(at, context) for at in scenes for context in range(len(source.contexts))]
        cases.sort(key=errors.__getitem__)
        for kind, case in (("typical", cases[(len(cases) - 1) // 2]), ("worst", cases[-1])):
            is_first = name == worst and kind == "worst"
            labels = {"seen": name in trained_types, "kind": kind, "opens": is_first}
            examples.append(_beside_best_baseline(source, *case) | labels)
    return examples


def _beside_best_baseline(trials: Trials, number: int, context: int) -> dict[str, Any]:
    scene = trials.scenes[number]
    errors = dict(zip(trials.methods, trials.errors[number, :, context], strict=True))
    truth = true_states(scene, trials.contexts, trials.horizon)[context]
    tracks: dict[str, Track] = {"truth": (truth, None)}
    for method in (MODEL, min(BASELINES, key=errors.__getitem__)):
        tracks[method] = (trials.states[method][number][context], errors[method])
    rollout = describe_rollout(scene.first(trials.contexts[context]), tracks)
    for track in rollout["tracks"]:
        track["poses"] = track["poses"].tolist()
    return rollout


def describe_rollout(given: Scene, tracks: Mapping[str, Track]) -> dict[str, Any]:
    """Describe a scene and its tracks for drawing. Each track starts at the last given frame."""
    pegs = given.statics[is_round(given.statics)]
    segments = given.statics[~is_round(given.statics)]
    return {
        "type": given.type,
        "context": len(given.states),
        "timestep": given.timestep,
        "bodies": [_outline(body) for body in given.bodies],
        "segments": [np.concatenate(segment_ends(shape)).round(1).tolist() for shape in segments],
        "segment_radii": segments["radius"].round(1).tolist(),
        "pegs": np.column_stack([pegs["position"], pegs["radius"]]).round(1).tolist(),
        **_own_canvas(given),
        "joints": [_joint(link) for link in locate_joints(given)],
        "tracks": [
            {
                "name": name,
                "error": None if error is None else round(float(error), 2),
                "poses": _rounded(np.concatenate([given.states[-1:, :, POSE], poses[..., POSE]])),
            }
            for name, (poses, error) in tracks.items()
        ],
    }


def _own_canvas(scene: Scene) -> dict[str, Any]:
    """Return a canvas around a scene that lies well off the usual one, or else nothing."""
    ends = [end for shape in scene.statics for end in segment_ends(shape)]
    points = np.vstack([scene.bodies["position"], *ends])
    low = points.min(0)
    high = points.max(0)
    if (low >= -_LEEWAY).all() and (high <= np.add(CANVAS, _LEEWAY)).all():
        return {}
    size = np.maximum(high - low + _LEEWAY, CANVAS)
    corner = (low + high - size) / 2
    return {"canvas": [corner.round().tolist(), size.round().tolist()]}


def _rounded(poses: np.ndarray) -> np.ndarray:
    return np.concatenate([poses[..., :2].round(1), poses[..., 2:].round(2)], axis=-1)


def _outline(body: np.void) -> dict[str, float]:
    width, height = (2 * body["half"]).round(1).tolist()
    return {"width": width, "height": height} if width else {"radius": round(body["radius"], 1)}


def _joint(link: np.void) -> dict[str, Any]:
    holder, body = link["bodies"].tolist()
    if holder == STATIC:
        return {"body": body, "anchor": link["anchors"][0].round(1).tolist()}
    return {"body": body, "other": holder}
