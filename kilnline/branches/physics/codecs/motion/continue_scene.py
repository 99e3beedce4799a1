"""Continue a 2D scene with a model of the motion codec, using only transformers and numpy.

    python continue_scene.py SCENE.jsonl --context 4 --frames 30 > predicted.jsonl

In each frame, every body first coasts at its velocity. One line then describes it and the things
near it, and the model ends that line with what happens to it:

    disc 33 wall 13 8 10 40 0 -34 0 47 moves 0 -13 0 -47 0 > push 0 50 0 0 0

Every export carries this file, and kilnline itself writes and reads the text with it. Vectors are
complex numbers, x + iy, so that a product turns one. Velocities are in pixels a frame.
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
SPEED, LENGTH = 0.2, 1.5  # pixels a frame, and pixels: below these, numbers are evenly spaced
LEVELS = 12  # above them, so many numbers span a factor of e
REACH = 4.0  # pixels; a thing further from a body's outline is not listed
ANGLE_ARM = 60  # pixels; an angle is written as the length of its arc at this radius
WALL_RADIUS = 2  # pixels, unless a segment gives its own
MOST_PAIRS = 1_000_000
_GUESSED_PIN = 150  # pixels


def to_number(amount: np.ndarray, unit: float) -> np.ndarray:
    """Small amounts are rounded finely, and large ones to within 4%."""
    return np.rint(LEVELS * np.arcsinh(amount / unit)).astype(int)


def to_amount(number: np.ndarray, unit: float) -> np.ndarray:
    return unit * np.sinh(number / LEVELS)


def vector(columns: np.ndarray) -> np.ndarray:
    return columns[..., 0] + 1j * columns[..., 1]


def xy(vectors: np.ndarray) -> np.ndarray:
    return np.stack([vectors.real, vectors.imag], axis=-1)


def direction(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(abs(vectors), 1e-9)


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
        ends = [end for joint in joints for end in self._ends(joint, joints, states[:64])]
        fields = [("body", int), ("other", int), ("kind", int), ("size", float), ("at", complex)]
        self.joints = np.array(ends, fields)

    def _ends(self, joint: Joint, joints: Sequence[Joint], states: np.ndarray) -> Iterator[tuple]:
        """The joint as each of its bodies sees it."""
        for near, far in ((0, 1), (1, 0)):
            body, other = joint.bodies[near], joint.bodies[far]
            if body < 0:
                continue
            start = self.start[body] + joint.anchors[near]
            anchor = joint.anchors[far]
            if other < 0 and anchor == 0 and joint.is_pivot:
                anchor = start
            elif other < 0 and anchor == 0:
                anchor = self._pin_anchor(body, joint.anchors[near], joints, states)
            if joint.is_pivot:
                yield body, other, PIVOT, 0, anchor
            else:
                yield body, other, PIN, abs(self.start[other] + anchor - start), anchor

    def _pin_anchor(
        self, body: int, offset: complex, joints: Sequence[Joint], states: np.ndarray
    ) -> complex:
        """Files omit where a pin hangs from. It is where the lines of its pulls cross."""
        pairs = [set(joint.bodies) for joint in joints if min(joint.bodies) >= 0]
        hanging = {body}
        while more := [pair for pair in pairs if len(pair & hanging) == 1]:
            hanging = hanging.union(*more)
        gained = np.diff(vector(states[..., 3:]), axis=0) - self.fall
        pulls = gained[:, list(hanging)] @ self.mass[list(hanging)]
        ends = vector(states[1:, body]) + offset * np.exp(1j * states[1:, body, 2])
        is_pulled = abs(pulls) > 1e-3
        is_alone = is_pulled.copy()  # a touch pushes too, so frames without one are tried first
        frame, near, *_, gap = near_shapes(self, *poses(self, states[1:])[1:])
        is_alone[frame[np.isin(near, list(hanging)) & (gap < 0.01)]] = False
        for chosen in (is_alone, is_pulled):
            anchor = crossing(ends[chosen], direction(pulls[chosen]))
            if anchor is not None:
                return anchor
        upwards = direction(np.append(pulls[is_pulled], -self.fall))[0]
        return self.start[body] + offset + _GUESSED_PIN * upwards


def crossing(points: np.ndarray, directions: np.ndarray) -> complex | None:
    """The point that most of these lines pass through, if there is one."""
    first, second = np.triu_indices(len(points), 1)
    turn = (directions[first].conj() * directions[second]).imag
    apart = ((points[second] - points[first]).conj() * directions[second]).imag
    is_clear = abs(turn) > 2e-4  # files round velocities
    if not is_clear.any():
        return None
    first = first[is_clear]
    candidates = points[first] + apart[is_clear] / turn[is_clear] * directions[first]
    misses = np.median(abs(((candidates[:, None] - points) * directions.conj()).imag), axis=1)
    return candidates[misses.argmin()] if misses.min() < 0.5 else None


class Near(NamedTuple):
    """The things that lines list, sorted by line and then with the most pressing last."""

    line: np.ndarray  # frame * bodies + body
    numbers: np.ndarray  # kind, size, friction, elasticity, share of the mass, offset, velocity
    gap: np.ndarray  # these two only choose what is listed, and are never written
    closing: np.ndarray


def poses(world: World, states: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By frame and shape, static ones too: its state, its place and the direction of its x axis."""
    statics = np.broadcast_to(world.statics, (len(states), *world.statics.shape))
    states = np.concatenate([states, statics], axis=1)
    return states, vector(states), np.exp(1j * states[..., 2])


def near_shapes(world: World, place: np.ndarray, axis: np.ndarray) -> list[np.ndarray]:
    """For each thing within reach of a body: frame, body, thing, kind, size, offset and gap."""

    def nearest(point: np.ndarray, frame: np.ndarray, shape: np.ndarray) -> np.ndarray:
        """On a box, or else on the centre line of a wall or at the centre of a disc."""
        local = xy((point - place[frame, shape]) / axis[frame, shape])
        half = xy(world.half[shape])
        return place[frame, shape] + axis[frame, shape] * vector(local.clip(-half, half))

    def extent(towards: Any, frame: Any, shape: Any) -> np.ndarray:
        local = direction(towards) / axis[frame, shape]
        half = world.half[shape]
        return abs(local.real) * half.real + abs(local.imag) * half.imag + world.radius[shape]

    may_meet = ~np.eye(world.bodies, place.shape[1] - 1, dtype=bool)
    for towards, centre in ((1, place.real), (1j, place.imag)):
        size = extent(towards, slice(None), slice(None)) + REACH / 2
        low, high = centre - size, centre + size
        may_meet = may_meet & (low[:, : world.bodies, None] < high[:, None, :-1])
        may_meet = may_meet & (high[:, : world.bodies, None] > low[:, None, :-1])
    if np.count_nonzero(may_meet) > 2 * MOST_PAIRS * len(place):  # each pair counts twice
        raise OverflowError(f"more than {MOST_PAIRS:,} pairs of shapes overlap or nearly touch")
    frame, body, other = np.nonzero(may_meet)
    offset = nearest(place[frame, body], frame, other) - place[frame, body]
    back = nearest(place[frame, other], frame, body) - place[frame, other]
    gap = np.maximum(
        abs(offset) - extent(offset, frame, body) - world.radius[other],
        abs(back) - extent(back, frame, other) - world.radius[body],
    )
    # Most walls have one thickness, so any other is written as such a wall with the same surface.
    extra = np.where(world.kind[other] == WALL, world.radius[other] - WALL_RADIUS, 0)
    offset -= direction(offset) * np.minimum(extra, abs(offset))
    columns = (frame, body, other, world.kind[other], world.radius[other] - extra, offset, gap)
    return [column[gap < REACH] for column in columns]


def joint_ends(world: World, place: np.ndarray, axis: np.ndarray) -> list[np.ndarray]:
    """As `near_shapes`, for the far end of each joint."""
    joints = np.tile(world.joints, len(place))
    frame = np.arange(len(place)).repeat(len(world.joints))
    body, other = joints["body"], joints["other"]
    offset = place[frame, other] + axis[frame, other] * joints["at"] - place[frame, body]
    return [frame, body, other, joints["kind"], joints["size"], offset, np.zeros(len(frame))]


def find_near(world: World, states: np.ndarray, most: int) -> Near:
    """Up to `most` things and joints for each body, in states of the shape (frames, bodies, 6)."""
    states, place, axis = poses(world, states)
    columns = zip(near_shapes(world, place, axis), joint_ends(world, place, axis), strict=True)
    frame, body, other, kind, size, offset, gap = map(np.concatenate, columns)

    lever = place[frame, body] + offset - place[frame, other]
    velocity = vector(states[frame, other, 3:] - states[frame, body, 3:])
    velocity += 1j * states[frame, other, 5] * lever
    is_joint = kind >= PIN
    closing = -(velocity * direction(offset).conj()).real
    closing = np.where(is_joint, abs(closing), closing.clip(0))
    both = np.maximum(world.mass[other] + world.mass[body], 1e-12)
    materials = [
        20 * world.friction[body] * world.friction[other] * ~is_joint,
        40 * world.elasticity[body] * world.elasticity[other] * ~is_joint,
        40 * np.where(world.mass[other] > 0, world.mass[other] / both, 1),
    ]
    rounded = (to_number(xy(offset), LENGTH), to_number(xy(velocity), SPEED))
    numbers = np.column_stack([kind, to_number(size, LENGTH), *np.rint(materials), *rounded])

    line = frame * world.bodies + body
    urgency = np.where(gap < 0.3, 3 * closing - gap / 10 + is_joint, -gap)
    order = np.lexsort((urgency, line))
    later = line[order].searchsorted(line[order], "right") - np.arange(len(line)) - 1
    kept = order[later < most]
    return Near(line[kept], numbers[kept].astype(int), gap[kept], closing[kept])


def coast(states: np.ndarray) -> np.ndarray:
    return states + np.concatenate([states[..., 3:], np.zeros_like(states[..., 3:])], axis=-1)


def write_prompts(
    world: World, coasted: np.ndarray, near: Near | None, lines: np.ndarray
) -> list[str]:
    """These lines, up to the answer. Without `near`, they give positions instead."""
    body = lines % world.bodies
    states = coasted.reshape(-1, 6)[lines]
    # A box looks the same after a quarter turn that swaps its sides.
    quarters = np.rint(states[:, 2] / (np.pi / 2))
    half = np.where(quarters % 2, 1j * world.half[body].conj(), world.half[body])
    tilt = states[:, 2] - quarters * np.pi / 2
    sizes = np.column_stack([xy(half + world.radius[body]), ANGLE_ARM * tilt])
    spin = states[:, 5] * world.arm[body]
    speeds = np.column_stack([xy(np.full(len(lines), world.fall)), states[:, 3:5], spin])
    if near is None:
        places = [[spell("at", place)] for place in to_number(states[:, :2], LENGTH).tolist()]
    else:
        firsts = near.line.searchsorted(lines).tolist()
        lasts = near.line.searchsorted(lines + 1).tolist()
        places = [
            [spell(KINDS[row[0]], row[1:]) for row in near.numbers[first:last].tolist()]
            for first, last in zip(firsts, lasts, strict=True)
        ]
    prompts = []
    rows = zip(to_number(sizes, LENGTH).tolist(), to_number(speeds, SPEED).tolist(), strict=True)
    for kind, (size, speed), place in zip(world.kind[body].tolist(), rows, places, strict=True):
        shape = spell("disc", size[:1]) if kind == DISC else spell("box", size)
        prompts.append(" ".join([shape, *place, spell("moves", speed), ">"]))
    return prompts


def spell(word: str, numbers: list[int]) -> str:
    return " ".join([word, *map(str, numbers)])


def next_states(world: World, states: np.ndarray, answers: Sequence[str]) -> np.ndarray:
    """Each body of a frame that has coasted gets its own answer, exactly as it was written."""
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
    """The factors from a state with rates a second to one with changes a frame."""
    return np.array([1, 1, 1, timestep, timestep, timestep])


# The rest of this file runs only as a script. kilnline has a quicker decoder for many scenes.


def load_model(folder: Path, trust: bool) -> Callable[[str], str]:
    """A function from a prompt to its answer, which keeps to the grammar and takes medians."""
    from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding

    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=trust)
    model.float().eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    newline = tokenizer.encode("\n", add_special_tokens=False)
    before = len(tokenizer.decode(newline))
    texts = [tokenizer.decode([*newline, token])[before:] for token in range(len(tokenizer))]
    numbers = [token for token, text in enumerate(texts) if re.fullmatch(r" (-|-?[0-9]+)", text)]
    numbers.sort(key=lambda token: -0.5 if texts[token] == " -" else int(texts[token]))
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
            chances = np.exp(logits - logits.max())
            running = chances[numbers].cumsum()
            chances[numbers] = 0
            token = int(chances.argmax())
            if running[-1] > chances[token]:
                token = numbers[running.searchsorted(running[-1] / 2)]
            tokens.append(token)
            answer += texts[token]
        return answer

    return answer_to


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
        place, velocity = body["position"], body.get("velocity", {"x": 0, "y": 0})
        angle, spin = body.get("angle", 0), body.get("angular_velocity", 0)
        return [place["x"], place["y"], angle, velocity["x"], velocity["y"], spin]

    def joint(link: dict[str, Any]) -> Joint:
        bodies = (index[link["body_a"]], index[link["body_b"]])
        anchors = (complex(*link.get("anchor_a", [0])), complex(*link.get("anchor_b", [0])))
        return Joint({"PivotJoint": True, "PinJoint": False}[link["type"]], bodies, anchors)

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
