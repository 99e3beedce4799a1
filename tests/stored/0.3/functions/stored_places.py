import re

import numpy as np

LINE = r"(-?[0-9]{1,4}) (-?[0-9]{1,4})"


def write(scene):
    """The number of bodies, then each body's place in each frame, in whole pixels."""
    places = np.rint(scene.states[..., :2]).clip(-9999, 9999).astype(int).reshape(-1, 2)
    return f"bodies {len(scene.bodies)}\n" + "".join(f"{x} {y}\n" for x, y in places)


def read(text, scene):
    places = np.array(re.findall(f"^{LINE}$", text, re.MULTILINE), float)
    frames = len(places) // len(scene.bodies)
    states = np.zeros((frames, len(scene.bodies), 6))
    states[..., :2] = places[: frames * len(scene.bodies)].reshape(frames, -1, 2)
    return states
