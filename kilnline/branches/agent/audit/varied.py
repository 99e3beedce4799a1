"""Cases that must be read: each has its own sanctions list, thresholds, firms and length.

Held-out seeds draw on names and thresholds that no other seed uses.
"""

import zlib
from functools import lru_cache, partial
from random import Random

from kilnline.branches.agent.audit import rules
from kilnline.branches.agent.audit.cases import Action, Case
from kilnline.branches.agent.audit.generator import NEAR_MISSES, Evidence, build_case
from kilnline.branches.agent.environment import HELD_OUT_SEEDS

_VOWELS = "aeiou"
_FIRST_SYLLABLES = [
    a + v + b for a, b in ("Nr", "Kl", "Tm", "Zf", "Hr", "Dn", "Gl", "Br") for v in _VOWELS
]
_LAST_SYLLABLES = [
    a + v + b for a, b in ("vx", "vk", "sr", "rn", "vl", "mr", "lx", "dn") for v in _VOWELS
]
_ALL_NAMES = [first + last for first in _FIRST_SYLLABLES for last in _LAST_SYLLABLES]
THOUSANDS = range(1, 72)  # of every amount
_LIST_LENGTHS = (3, 8)
_TRANSACTIONS = (4, 10)
_OTHER_FIRMS = 8
_DECOYS = 0.3


@lru_cache
def names(is_held_out: bool) -> list[str]:
    return [name for name in _ALL_NAMES if _is_held_out(name) == is_held_out]


@lru_cache
def thresholds(is_held_out: bool) -> list[int]:
    """Return the thresholds of one split, in thousands."""
    return [number for number in range(3, 69) if (number % 10 in (7, 8)) == is_held_out]


def whole_tokens() -> list[str]:
    """Return texts that become one token each, so that every name and amount is two tokens."""
    lines = (f"{name}: {wording}\n" for name, wording in rules.WORDING.items())
    return [
        *(f" {start}" for start in (*_FIRST_SYLLABLES, *THOUSANDS)),
        *_LAST_SYLLABLES,
        *(f",{rest:03}" for rest in range(0, 1000, 10)),
        *(words for line in lines for words in line.split(" {}") if len(words) > 2),
    ]


@lru_cache(maxsize=1024)
def generate_varied(seed: int) -> tuple[Case, Action]:
    """Return a case and its right action. Callers share the result, so they must not change it."""
    return build_case(seed, partial(_evidence, is_held_out=seed in HELD_OUT_SEEDS))


def _evidence(rng: Random, broken: str | None, is_dormant: bool, is_held_out: bool) -> Evidence:
    values = thresholds(is_held_out)
    band = rng.choice([value for value in values[:-2] if value + 1 in values])
    limit = rng.choice([value for value in values if value > band + 1])
    count = rng.randint(*_TRANSACTIONS)
    thousands = _thousands(rng, count, band, limit, broken, is_dormant)
    amounts = [1000 * value + rng.randrange(0, 1000, 10) for value in thousands]
    listed, firms = _firms(rng, count, names(is_held_out), broken == rules.SANCTIONS)
    return Evidence(
        amounts, firms, rules.texts(listed, 1000 * band, 1000 * band + 1000, 1000 * limit)
    )


def _thousands(
    rng: Random, count: int, band: int, limit: int, broken: str | None, is_dormant: bool
) -> list[int]:
    """Draw the amounts' thousands. `band` is the structuring rule's, and `limit` dormancy's."""
    small = [value for value in range(1, limit) if value != band]
    kind = rng.random()
    if broken == rules.STRUCTURING:
        found = [band] * rng.choice((3, 3, 4))
    elif kind < NEAR_MISSES:
        found = [band, band, band + rng.choice((-1, 1))]
    elif kind < NEAR_MISSES + _DECOYS:  # or three close amounts would give the answer away
        found = [rng.choice(small)] * 3
    else:
        found = [band] * rng.randint(0, 1)
    if broken == rules.DORMANCY:
        found.append(limit + rng.randrange(3))
    elif len(found) < count and rng.random() < NEAR_MISSES:
        found.append(limit - 1)
    may_be_large = not is_dormant or broken == rules.DORMANCY
    while len(found) < count:
        is_large = may_be_large and rng.random() < 0.2
        found.append(limit + rng.randrange(3) if is_large else rng.choice(small))
    rng.shuffle(found)
    return found


def _firms(
    rng: Random, count: int, known: list[str], is_listed: bool
) -> tuple[list[str], list[str]]:
    """Draw the sanctions list, and the counterparties."""
    drawn = rng.sample(known, _OTHER_FIRMS + rng.randint(*_LIST_LENGTHS))
    listed = drawn[_OTHER_FIRMS:]
    firms = rng.choices(drawn[:_OTHER_FIRMS], k=count)
    close = [alike for name in listed for alike in _look_alikes(name) if alike not in listed]
    if close and rng.random() < NEAR_MISSES:
        firms[0] = rng.choice(close)
    if is_listed:
        firms[1] = rng.choice(listed)
    rng.shuffle(firms)
    return listed, firms


def _look_alikes(name: str) -> list[str]:
    """Return the names of the same split that differ from this one in at most one vowel."""
    changed = [name[:at] + vowel + name[at + 1 :] for at in (1, 4) for vowel in _VOWELS]
    return [other for other in changed if _is_held_out(other) == _is_held_out(name)]


def _is_held_out(name: str) -> bool:
    return zlib.crc32(name.encode()) % 5 == 0
