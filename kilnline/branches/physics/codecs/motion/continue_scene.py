"""Continue a 2D scene with a model of the motion codec, using only transformers and numpy.

    python continue_scene.py SCENE.jsonl --context 4 --frames 30 > predicted.jsonl

In each frame, every body first coasts at its velocity. One line then describes it and the things
near it, and the model ends that line with what happens to it:

    disc 33 wall 13 8 10 40 0 -34 0 47 moves 0 -13 0 -47 0 > push 0 50 0 0 0

Every export carries this file, and kilnline itself writes and reads the text with it. Vectors are
complex numbers, x + iy: a product with a unit vector turns one, and a quotient turns it back.
Velocities are in pixels a frame.
"""

import argparse
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

KINDS = ("disc", "box", "wall", "pin", "pivot")
DISC, BOX, WALL, PIN, PIVOT = range(5)
# Numbers are evenly spaced below these two units. Above them, LEVELS numbers span a factor of e.
SPEED = 0.2  # pixels a frame
LENGTH = 1.5  # pixels
LEVELS = 12
FRICTION_LEVELS = 20  # the number that is written for a friction of 1
SHARE_LEVELS = 40  # and for an elasticity of 1, or for all of a pair's mass
TOUCHING = 0.3  # pixels; nearer things are ranked by how hard they press, and others by distance
REACH = 4.0  # pixels; a thing further from a body's outline is not listed
ANGLE_ARM = 60  # pixels; an angle is written as the length of its arc at this radius
WALL_RADIUS = 2  # pixels, unless a segment gives its own
MOST_PAIRS = 1_000_000
_GUESSED_PIN = 150  # pixels; the length of a pin whose anchor the frames do not show
_PIN_FRAMES = 64  # the most frames in which that anchor is looked for
_JOINT_END = [("body", int), ("other", int), ("kind", int), ("size", float), ("at", complex)]


def to_number(amount: np.ndarray, unit: float) -> np.ndarray:
    """Round an amount to the integer that is written: finely if small, else to within 4%."""
    return np.rint(LEVELS * np.arcsinh(amount / unit)).astype(int)


def to_amount(number: np.ndarray, unit: float) -> np.ndarray:
    return unit * np.sinh(number / LEVELS)


def vector(columns: np.ndarray) -> np.ndarray:
    """Read the first two columns as complex numbers. `xy` goes the other way."""
    return columns[..., 0] + 1j * columns[..., 1]


def xy(vectors: np.ndarray) -> np.ndarray:
    return np.stack([vectors.real, vectors.imag], axis=-1)


def direction(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(abs(vectors), 1e-9)


def cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the cross product, which for unit vectors is the sine of the angle between them."""
    return (first.conj() * second).imag


class Joint(NamedTuple):
    is_pivot: bool
    bodies: tuple[int, int]  # -1 is the world
    anchors: tuple[complex, complex]  # from each body; in the world, 0 means "not given"


class World:
    """All that stays the same in a scene. A state is x, y, angle and their changes in a frame.

    `shapes` has a row for each body and then each static thing: x, y, angle, half width, half
    height, radius, mass, friction and elasticity. `states` are the known frames.
    """

    def __init__(
        self, shapes: np.ndarray, joints: Sequence[Joint], fall: complex, states: np.ndarray
    ) -> None:
        self.bodies = states.shape[1]
        shapes = np.vstack([shapes, np.zeros(9)])  # the world, as a last shape at the origin
        self.start = vector(shapes)
        self.half = vector(shapes[:, 3:])
        self.radius, self.mass, self.friction, self.elasticity = shapes[:, 5:].T
        self.kind = np.select([self.half == 0, self.half.imag == 0], [DISC, WALL], BOX)
        self.statics = np.pad(shapes[self.bodies :, :3], ((0, 0), (0, 3)))
        self.fall = fall
        self.movable = np.flatnonzero(self.mass[: self.bodies])  # the others only coast
        # A spin is written as the speed at the radius of gyration.
        self.arm = np.sqrt(abs(self.half) ** 2 / 3 + self.radius**2 / 2)[: self.bodies]
        ends = [end for joint in joints for end in self._ends(joint, joints, states[:_PIN_FRAMES])]
        self.joints = np.array(ends, _JOINT_END)

    def _ends(self, joint: Joint, joints: Sequence[Joint], states: np.ndarray) -> Iterator[tuple]:
        """Yield the joint as each of its bodies sees it, with the fields of _JOINT_END."""
        for near, far in ((0, 1), (1, 0)):
            body = joint.bodies[near]
            other = joint.bodies[far]
            if body < 0:
                continue
            start = self.start[body] + joint.anchors[near]
            anchor = joint.anchors[far]
            is_missing = other < 0 and anchor == 0
            if joint.is_pivot:
                yield body, other, PIVOT, 0, start if is_missing else anchor
                continue
            if is_missing:
                anchor = self._pin_anchor(body, joint.anchors[near], joints, states)
            yield body, other, PIN, abs(self.start[other] + anchor - start), anchor

    def _pin_anchor(
        self, body: int, offset: complex, joints: Sequence[Joint], states: np.ndarray
    ) -> complex:
        """Find where a pin hangs from, which files omit.

        A pin pulls only along itself. So the momentum that its bodies gain beyond gravity points
        at the anchor in every frame, and the anchor is where those lines cross.
        """
        hanging = joined_bodies(body, joints)
        gained = np.diff(vector(states[..., 3:]), axis=0) - self.fall
        pulls = gained[:, hanging] @ self.mass[hanging]
        ends = vector(states[1:, body]) + offset * np.exp(1j * states[1:, body, 2])
        is_pulled = abs(pulls) > 1e-3

        # A touch pushes too, so the frames without one are tried first.
        things = near_shapes(self, poses_of(self, states[1:]))
        is_touch = np.isin(things.body, hanging) & (things.gap < 0.01)
        is_only_pulled = is_pulled.copy()
        is_only_pulled[things.frame[is_touch]] = False
        for chosen in (is_only_pulled, is_pulled):
            anchor = crossing(ends[chosen], direction(pulls[chosen]))
            if anchor is not None:
                return anchor

        # It has not swung. Guess along its first pull, or else against gravity.
        upwards = direction(np.append(pulls[is_pulled], -self.fall))[0]
        return self.start[body] + offset + _GUESSED_PIN * upwards


def joined_bodies(body: int, joints: Sequence[Joint]) -> list[int]:
    """Return the body, and all that are joined to it directly or through other bodies."""
    pairs = [set(joint.bodies) for joint in joints if min(joint.bodies) >= 0]
    members = {body}
    while True:
        leading_out = [pair for pair in pairs if len(pair & members) == 1]
        if not leading_out:
            return list(members)
        members = members.union(*leading_out)


def crossing(points: np.ndarray, directions: np.ndarray) -> complex | None:
    """Return the point that most of these lines pass within half a pixel of, if there is one."""
    first, second = np.triu_indices(len(points), 1)
    turn = cross(directions[first], directions[second])
    apart = cross(points[second] - points[first], directions[second])
    is_clear = abs(turn) > 2e-4  # files round velocities, which blurs nearly parallel lines
    if not is_clear.any():
        return None
    first = first[is_clear]
    candidates = points[first] + apart[is_clear] / turn[is_clear] * directions[first]
    in_line_axes = (candidates[:, None] - points) * directions.conj()
    misses = np.median(abs(in_line_axes.imag), axis=1)
    return candidates[misses.argmin()] if misses.min() < 0.5 else None


class Poses(NamedTuple):
    """Every shape in some frames: the bodies, the static things, and last the world's origin."""

    states: np.ndarray  # (frames, shapes, 6)
    centre: np.ndarray  # (frames, shapes)
    axis: np.ndarray  # (frames, shapes): the unit vector along the shape's width


class Things(NamedTuple):
    """Shapes or joints near bodies, with one entry for each thing, body and frame."""

    frame: np.ndarray
    body: np.ndarray
    other: np.ndarray  # the shape, or the one at the joint's far end
    kind: np.ndarray
    size: np.ndarray  # a shape's radius, or a pin's length
    offset: np.ndarray  # from the body's centre to the shape's nearest point, or to that far end
    gap: np.ndarray  # between the outlines


class Near(NamedTuple):
    """The things that lines list, sorted by line and then with the most pressing last."""

    line: np.ndarray  # frame * bodies + body
    numbers: np.ndarray  # kind, size, friction, elasticity, share of the mass, offset, velocity
    gap: np.ndarray  # these two only choose what is listed, and are never written
    closing: np.ndarray


def poses_of(world: World, states: np.ndarray) -> Poses:
    """Add the static things to (frames, bodies, 6) states."""
    statics = np.broadcast_to(world.statics, (len(states), *world.statics.shape))
    states = np.concatenate([states, statics], axis=1)
    return Poses(states, vector(states), np.exp(1j * states[..., 2]))


def nearest_point(
    point: np.ndarray, centre: np.ndarray, axis: np.ndarray, half: np.ndarray
) -> np.ndarray:
    """Return the nearest point of a box, of a wall's centre line, or a disc's centre."""
    local = xy((point - centre) / axis)
    clipped = local.clip(-xy(half), xy(half))
    return centre + axis * vector(clipped)


def extent(towards: Any, axis: np.ndarray, half: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Return how far a shape's outline reaches from its centre in this direction."""
    local = direction(towards) / axis
    return abs(local.real) * half.real + abs(local.imag) * half.imag + radius


def candidate_pairs(world: World, poses: Poses) -> tuple[np.ndarray, ...]:
    """Return the frames, bodies and other shapes whose bounding boxes are within REACH."""
    frames, shapes = poses.centre.shape
    may_meet = ~np.eye(world.bodies, shapes - 1, dtype=bool)  # neither itself nor the origin
    for towards, centre in ((1, poses.centre.real), (1j, poses.centre.imag)):
        size = extent(towards, poses.axis, world.half, world.radius) + REACH / 2
        low = centre - size
        high = centre + size
        may_meet = may_meet & (low[:, : world.bodies, None] < high[:, None, :-1])
        may_meet = may_meet & (high[:, : world.bodies, None] > low[:, None, :-1])
    if np.count_nonzero(may_meet) > 2 * MOST_PAIRS * frames:  # each pair counts twice
        raise OverflowError(f"more than {MOST_PAIRS:,} pairs of shapes overlap or nearly touch")
    return np.nonzero(may_meet)


def look_at(
    world: World, poses: Poses, frame: np.ndarray, shape: np.ndarray, other: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset from a shape's centre to the other's nearest point, and the gap on it."""
    centre = poses.centre[frame, shape]
    point = nearest_point(
        centre, poses.centre[frame, other], poses.axis[frame, other], world.half[other]
    )
    offset = point - centre
    inside = extent(offset, poses.axis[frame, shape], world.half[shape], world.radius[shape])
    return offset, abs(offset) - inside - world.radius[other]


def near_shapes(world: World, poses: Poses) -> Things:
    """Return the shapes within REACH of each body's outline."""
    frame, body, other = candidate_pairs(world, poses)
    # For two boxes, either view can underestimate the gap, so the larger is taken.
    offset, gap_from_body = look_at(world, poses, frame, body, other)
    _, gap_from_other = look_at(world, poses, frame, other, body)
    gap = np.maximum(gap_from_body, gap_from_other)

    # Most walls have one thickness, so any other is written as such a wall with the same surface.
    extra = np.where(world.kind[other] == WALL, world.radius[other] - WALL_RADIUS, 0)
    offset -= direction(offset) * np.minimum(extra, abs(offset))
    size = world.radius[other] - extra
    things = Things(frame, body, other, world.kind[other], size, offset, gap)
    return Things(*(column[gap < REACH] for column in things))


def joint_ends(world: World, poses: Poses) -> Things:
    """Return the far end of each body's joints. They always count as touching."""
    frames = len(poses.centre)
    joints = np.tile(world.joints, frames)
    frame = np.arange(frames).repeat(len(world.joints))
    body = joints["body"]
    other = joints["other"]
    far_end = poses.centre[frame, other] + poses.axis[frame, other] * joints["at"]
    offset = far_end - poses.centre[frame, body]
    return Things(frame, body, other, joints["kind"], joints["size"], offset, np.zeros(len(frame)))


def relative_velocity(poses: Poses, things: Things) -> np.ndarray:
    """Return the velocity of the point that each offset leads to, less that of the body."""
    body = poses.states[things.frame, things.body]
    other = poses.states[things.frame, things.other]
    lever = vector(body) + things.offset - vector(other)
    spin = other[:, 5]
    return vector(other[:, 3:] - body[:, 3:]) + 1j * spin * lever


def describe(world: World, things: Things, velocity: np.ndarray) -> np.ndarray:
    """Return the (things, 9) integers of `Near.numbers`."""
    body = things.body
    other = things.other
    is_joint = things.kind >= PIN
    friction = FRICTION_LEVELS * world.friction[body] * world.friction[other]
    elasticity = SHARE_LEVELS * world.elasticity[body] * world.elasticity[other]
    pair_mass = np.maximum(world.mass[other] + world.mass[body], 1e-12)
    mass_share = np.where(world.mass[other] > 0, world.mass[other] / pair_mass, 1)
    columns = [
        things.kind,
        to_number(things.size, LENGTH),
        np.rint(np.where(is_joint, 0, friction)),
        np.rint(np.where(is_joint, 0, elasticity)),
        np.rint(SHARE_LEVELS * mass_share),
        to_number(xy(things.offset), LENGTH),
        to_number(xy(velocity), SPEED),
    ]
    return np.column_stack(columns).astype(int)


def find_near(world: World, states: np.ndarray, most: int) -> Near:
    """List up to `most` shapes and joints for each body, in (frames, bodies, 6) states."""
    poses = poses_of(world, states)
    columns = zip(near_shapes(world, poses), joint_ends(world, poses), strict=True)
    things = Things(*map(np.concatenate, columns))
    velocity = relative_velocity(poses, things)
    numbers = describe(world, things, velocity)

    # A joint resists motion both ways along it, and a shape only motion towards it.
    is_joint = things.kind >= PIN
    closing = -(velocity * direction(things.offset).conj()).real
    closing = np.where(is_joint, abs(closing), closing.clip(0))
    gap = things.gap
    urgency = np.where(gap < TOUCHING, 3 * closing - gap / 10 + is_joint, -gap)

    line = things.frame * world.bodies + things.body
    order = np.lexsort((urgency, line))
    line_ends = line[order].searchsorted(line[order], "right")
    more_urgent = line_ends - np.arange(len(line)) - 1  # how many follow it in its line
    kept = order[more_urgent < most]
    return Near(line[kept], numbers[kept], gap[kept], closing[kept])


def coast(states: np.ndarray) -> np.ndarray:
    """Move each body on by one frame at its velocity."""
    return states + np.concatenate([states[..., 3:], np.zeros_like(states[..., 3:])], axis=-1)


def write_prompts(
    world: World, coasted: np.ndarray, near: Near | None, lines: np.ndarray
) -> list[str]:
    """Write these lines up to their answers. Without `near`, they give positions instead."""
    body = lines % world.bodies
    states = coasted.reshape(-1, 6)[lines]
    shapes = shape_phrases(world, body, states[:, 2])
    if near is None:
        places = [[phrase("at", place)] for place in to_number(states[:, :2], LENGTH).tolist()]
    else:
        places = near_phrases(near, lines)
    fall = xy(np.full(len(lines), world.fall))
    spin = states[:, 5] * world.arm[body]
    speeds = to_number(np.column_stack([fall, states[:, 3:5], spin]), SPEED).tolist()
    return [
        " ".join([shape, *place, phrase("moves", speed), ">"])
        for shape, place, speed in zip(shapes, places, speeds, strict=True)
    ]


def shape_phrases(world: World, body: np.ndarray, angle: np.ndarray) -> list[str]:
    """Write each body as a disc with its radius, or as a box with its half sizes and tilt."""
    # A box looks the same after a quarter turn that swaps its sides.
    quarters = np.rint(angle / (np.pi / 2))
    half = np.where(quarters % 2, 1j * world.half[body].conj(), world.half[body])
    tilt = angle - quarters * np.pi / 2
    sizes = to_number(np.column_stack([xy(half + world.radius[body]), ANGLE_ARM * tilt]), LENGTH)
    return [
        phrase("disc", size[:1]) if kind == DISC else phrase("box", size)
        for kind, size in zip(world.kind[body].tolist(), sizes.tolist(), strict=True)
    ]


def near_phrases(near: Near, lines: np.ndarray) -> list[list[str]]:
    """Write, for each line, a phrase for each thing that it lists."""
    firsts = near.line.searchsorted(lines).tolist()
    lasts = near.line.searchsorted(lines + 1).tolist()
    return [
        [phrase(KINDS[row[0]], row[1:]) for row in near.numbers[first:last].tolist()]
        for first, last in zip(firsts, lasts, strict=True)
    ]


def phrase(word: str, numbers: list[int]) -> str:
    return " ".join([word, *map(str, numbers)])


def next_states(world: World, states: np.ndarray, answers: Sequence[str]) -> np.ndarray:
    """Apply each movable body's answer, exactly as written, to a frame that has coasted."""
    words = [answer.split() for answer in answers]
    kinds = np.array([line[0] for line in words], str)
    free, at_rest, pushed = (world.movable[kinds == kind] for kind in ("free", "rest", "push"))
    pushes = np.array([line[1:] for line in words if line[0] == "push"], int).reshape(-1, 5)
    states = states.copy()
    states[free, 3:5] += (world.fall.real, world.fall.imag)
    states[at_rest, 3:] = 0
    states[pushed, 3:5] += to_amount(pushes[:, :2], SPEED)
    states[pushed, 5] += to_amount(pushes[:, 2], SPEED) / world.arm[pushed]
    states[pushed, :2] += to_amount(pushes[:, 3:], LENGTH)
    return states


class Rollout:
    """A scene that goes on from `state`, a frame for each call of `advance`."""

    def __init__(self, world: World, state: np.ndarray, neighbours: int) -> None:
        self._world = world
        self._neighbours = neighbours
        self._coasted = coast(state)

    def prompts(self) -> list[str]:
        coasted = self._coasted[None]
        near = find_near(self._world, coasted, self._neighbours) if self._neighbours else None
        return write_prompts(self._world, coasted, near, self._world.movable)

    def advance(self, answers: Sequence[str]) -> np.ndarray:
        state = next_states(self._world, self._coasted, answers)
        self._coasted = coast(state)
        return state


def per_frame(timestep: float) -> np.ndarray:
    """Return the factors that turn a state's rates a second into changes a frame."""
    return np.array([1, 1, 1, timestep, timestep, timestep])


# The rest of this file runs only as a script. kilnline has a quicker decoder for many scenes.


def load_model(folder: Path, trust: bool) -> Callable[[str], str]:
    """Return a function that answers a prompt, keeping to the grammar and taking medians."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trust)
    model.float().eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)

    # What each token adds to a text. After a newline, no tokenizer drops a leading space.
    newline = tokenizer.encode("\n", add_special_tokens=False)
    before = len(tokenizer.decode(newline))
    texts = [tokenizer.decode([*newline, token])[before:] for token in range(len(tokenizer))]
    numbers = [token for token, text in enumerate(texts) if re.fullmatch(r" (-|-?[0-9]+)", text)]
    numbers.sort(key=lambda token: -0.5 if texts[token] == " -" else int(texts[token]))

    # The grammar: with every digit as 0, an answer must begin as one of these forms does.
    pushes = itertools.product([" push"], *[(" 0", " 00", " -0", " -00")] * 5, ["\n"])
    forms = [" free\n", " rest\n", *map("".join, pushes)]
    starts = {form[:size] for form in forms for size in range(1, len(form) + 1)}
    form_of = functools.partial(re.sub, "[0-9]", "0")

    @functools.cache
    def allowed(form: str) -> np.ndarray:
        return np.array([bool(text) and form + form_of(text) in starts for text in texts])

    @functools.cache
    def answer_to(prompt: str) -> str:
        tokens = [tokenizer.bos_token_id, *tokenizer.encode(prompt, add_special_tokens=False)]
        answer = ""
        while not answer.endswith("\n"):
            ids = BatchEncoding({"input_ids": [tokens]}, tensor_type="pt")
            logits = model(**ids)["logits"][0, -1, : len(texts)]
            logits = np.where(allowed(form_of(answer)), logits.numpy(), -np.inf)
            token = choose_token(logits, numbers)
            tokens.append(token)
            answer += texts[token]
        return answer

    return answer_to


def choose_token(logits: np.ndarray, numbers: list[int]) -> int:
    """Take the likeliest token. All `numbers`, which are in order, count as one: their median."""
    weights = np.exp(logits - logits.max())
    cumulative = weights[numbers].cumsum()
    weights[numbers] = 0
    best_word = int(weights.argmax())
    if cumulative[-1] > weights[best_word]:
        return numbers[cumulative.searchsorted(cumulative[-1] / 2)]
    return best_word


def read_scene(header: dict[str, Any], frames: list[list[dict]]) -> tuple[World, np.ndarray]:
    def point(value: dict[str, float]) -> complex:
        return complex(value["x"], value["y"])

    def shape(thing: dict[str, Any]) -> list[float]:
        if thing["type"] == "segment":
            centre = (point(thing["p1"]) + point(thing["p2"])) / 2
            reach = point(thing["p2"]) - centre
            outline = [float(np.angle(reach)), abs(reach), 0, thing.get("radius", WALL_RADIUS)]
        elif thing["type"] == "rectangle":
            centre = point(thing["position"])
            outline = [0, thing["width"] / 2, thing["height"] / 2, 0]
        else:
            centre = point(thing.get("position") or thing["center"])
            outline = [0, 0, 0, thing["radius"]]
        material = thing.get("material", {**thing, "mass": 0})
        mass = material["mass"] if np.isfinite(material["mass"]) else 0
        surface = [material["friction"], material["elasticity"]]
        return [centre.real, centre.imag, *outline, mass, *surface]

    def state(body: dict[str, Any]) -> list[float]:
        place = body["position"]
        velocity = body.get("velocity", {"x": 0, "y": 0})
        angle = body.get("angle", 0)
        spin = body.get("angular_velocity", 0)
        return [place["x"], place["y"], angle, velocity["x"], velocity["y"], spin]

    def joint(link: dict[str, Any]) -> Joint:
        bodies = (index[link["body_a"]], index[link["body_b"]])
        anchors = (complex(*link.get("anchor_a", [0])), complex(*link.get("anchor_b", [0])))
        if link["type"] not in ("PinJoint", "PivotJoint"):
            raise ValueError(f"a joint has the type {link['type']}")
        return Joint(link["type"] == "PivotJoint", bodies, anchors)

    index = {"static": -1} | {body["id"]: at for at, body in enumerate(header["objects"])}
    frames = [sorted(frame, key=lambda body: index[body["id"]]) for frame in frames]
    states = np.array([[*map(state, frame)] for frame in frames]) * per_frame(header["timestep"])
    shapes = np.array([*map(shape, header["objects"] + header.get("static_geometry", []))])
    fall = point(header["gravity"]) * header["timestep"] ** 2
    return World(shapes, [*map(joint, header.get("constraints", []))], fall, states), states


def main() -> None:
    parser = argparse.ArgumentParser(description="Print a scene's header and its next frames.")
    parser.add_argument("scene", type=Path, help="a .jsonl file, with lengths in pixels")
    parser.add_argument("--context", type=int, default=4, help="frames to read (4)")
    parser.add_argument("--frames", type=int, default=30, help="frames to write (30)")
    parser.add_argument("--trust-remote-code", action="store_true", help="for a custom class")
    arguments = parser.parse_args()
    try:
        lines = filter(str.strip, arguments.scene.read_text(encoding="utf-8-sig").splitlines())
        header, *given = map(json.loads, itertools.islice(lines, 1 + arguments.context))
        frames = [frame["objects"] for frame in given] or [header["objects"]]
        world, states = read_scene(header, frames)
    except (OSError, ValueError, LookupError, TypeError) as error:
        parser.exit(1, f"error: {arguments.scene} is no scene file ({error!r}). Check it.\n")
    folder = Path(__file__).parent
    answer_to = load_model(folder, arguments.trust_remote_code)
    neighbours = json.loads((folder / "codec.json").read_bytes())["neighbours"]
    rollout = Rollout(world, states[-1], neighbours)
    print(json.dumps(header))
    first = given[-1]["frame"] + 1 if given else 1
    for number in range(first, first + arguments.frames):
        frame = rollout.advance([answer_to(prompt) for prompt in rollout.prompts()])
        frame = frame / per_frame(header["timestep"])
        objects = []
        for body, state in zip(header["objects"], frame, strict=True):
            x, y, angle, vx, vy, spin = state.round(6).tolist()
            motion = {"velocity": {"x": vx, "y": vy}, "angle": angle, "angular_velocity": spin}
            objects.append({"id": body["id"], "position": {"x": x, "y": y}, **motion})
        print(json.dumps({"frame": number, "objects": objects}))


if __name__ == "__main__":
    main()
