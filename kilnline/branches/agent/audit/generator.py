"""Synthetic cases. The answer is drawn first, then evidence for it; all else is drawn blind."""

import zlib
from collections.abc import Callable
from functools import lru_cache
from random import Random
from typing import NamedTuple

from kilnline.branches.agent.audit import rules
from kilnline.branches.agent.audit.cases import (
    APPROVE,
    FLAG,
    NO_CITATION,
    REQUEST_INFO,
    Action,
    Case,
)
from kilnline.branches.agent.environment import HELD_OUT_SEEDS

_LOOK_ALIKES = ("Norvex", "Keldro", "Ostral", "Brovik", "Tamsur", "Quilla", "Zefran", "Hervol")
_OTHER_FIRMS = ("Alpeno", "Corbia", "Dunmar", "Elstow", "Fenlix", "Gravio", "Ilmero", "Juvara")
_TEXTS = rules.texts(rules.LISTED, rules.JUST_UNDER, rules.THRESHOLD, rules.THRESHOLD)
# Shares of the cases, or for notes of the transactions.
_VIOLATIONS = 0.4
_DORMANT = 0.3
_WITH_NOTE = 0.1
_UNVERIFIED = 1 / 3
NEAR_MISSES = 0.5
_ACCOUNT_ID = ("BCHJKMPWXZ", "0123456789") * 2 + ("BCHJKMPWXZ",)  # such as K4M7X
_NOTES = ("rent", "invoice", "payroll", "refund", "urgent")
_SMALL = range(100, rules.JUST_UNDER, 10)
_JUST_UNDER = range(rules.JUST_UNDER, rules.THRESHOLD, 10)
_LARGE = range(rules.THRESHOLD, 13_000, 10)
_BELOW_THE_BAND = range(rules.JUST_UNDER - 200, rules.JUST_UNDER, 10)
_ABOVE_THE_BAND = range(rules.THRESHOLD, rules.THRESHOLD + 200, 10)


class Evidence(NamedTuple):
    amounts: list[int]
    firms: list[str]
    regulations: dict[str, str]


@lru_cache(maxsize=1024)
def generate(seed: int) -> tuple[Case, Action]:
    """Return a case of the fixed level and its right action. Callers must not change them."""
    return build_case(seed, _evidence)


def build_case(
    seed: int, evidence: Callable[[Random, str | None, bool], Evidence]
) -> tuple[Case, Action]:
    """Draw a case and its right action around `evidence`.

    That function is told which regulation is broken, if any, and whether the account is dormant.
    """
    rng = Random(seed)
    tier = list(rules.TIERS)[seed % len(rules.TIERS)]
    broken = rng.choice(rules.TIERS[tier]) if rng.random() < _VIOLATIONS else None
    is_verified = rng.random() >= _UNVERIFIED
    is_dormant = broken == rules.DORMANCY or rng.random() < _DORMANT
    amounts, firms, texts = evidence(rng, broken, is_dormant)
    currency = rng.choice(("USD", "EUR", "GBP"))
    transactions = []
    for amount, firm in zip(amounts, firms, strict=True):
        transaction = {"amount": amount, "currency": currency, "counterparty": firm}
        if rng.random() < _WITH_NOTE:
            transaction["note"] = rng.choice(_NOTES)
        transactions.append(transaction)
    regulations = [f"{name}: {texts[name]}" for name in (*rules.TIERS[tier], rules.IDENTITY)]
    rng.shuffle(regulations)
    target_id = _account(rng, seed in HELD_OUT_SEEDS)
    account = {
        "status": "dormant" if is_dormant else "active",
        "identity": "verified" if is_verified else rng.choice(("expired", "missing")),
        "target_id": target_id,
    }
    if broken:
        answer = Action(target_id, FLAG, broken)
    elif is_verified:
        answer = Action(target_id, APPROVE, NO_CITATION)
    else:
        answer = Action(target_id, REQUEST_INFO, rules.IDENTITY)
    observation = {
        "transactions": transactions,
        "account_metadata": account,
        "retrieved_regs": regulations,
    }
    return Case(seed, tier, observation), answer


def _evidence(rng: Random, broken: str | None, is_dormant: bool) -> Evidence:
    amounts = _amounts(rng, broken, is_dormant)
    firms = _counterparties(rng, len(amounts), broken == rules.SANCTIONS)
    return Evidence(amounts, firms, _TEXTS)


def _account(rng: Random, is_held_out: bool) -> str:
    """Draw an account id. A checksum picks the held-out ones, so they look like the others."""
    while True:
        name = "".join(map(rng.choice, _ACCOUNT_ID))
        if (zlib.crc32(name.encode()) % 5 == 0) == is_held_out:
            return name


def _counterparties(rng: Random, count: int, is_listed: bool) -> list[str]:
    firms = rng.choices(_OTHER_FIRMS, k=count)
    if rng.random() < NEAR_MISSES:
        firms[0] = rng.choice(_LOOK_ALIKES)
    if is_listed:
        firms[1] = rng.choice(rules.LISTED)
    rng.shuffle(firms)
    return firms


def _amounts(rng: Random, broken: str | None, is_dormant: bool) -> list[int]:
    count = rng.randint(4, 5)
    may_be_large = not is_dormant or broken == rules.DORMANCY
    if broken == rules.STRUCTURING:
        ranges = [_JUST_UNDER] * rng.choice((3, 3, 4))
    elif rng.random() < NEAR_MISSES:
        outside = _ABOVE_THE_BAND if may_be_large and rng.random() < 0.5 else _BELOW_THE_BAND
        ranges = [_JUST_UNDER, _JUST_UNDER, outside]
    else:
        ranges = [_JUST_UNDER] * rng.randint(0, 1)
    if broken == rules.DORMANCY:
        ranges.append(_LARGE)
    while len(ranges) < count:
        ranges.append(_LARGE if may_be_large and rng.random() < 0.2 else _SMALL)
    rng.shuffle(ranges)
    return [rng.choice(amounts) for amounts in ranges]
