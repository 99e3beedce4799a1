"""What each policy did on each held-out case, and the measures that follow from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kilnline.branches.agent.audit.cases import APPROVE, DECISIONS, FLAG, Action, Case
from kilnline.branches.agent.audit.environment import AuditEnvironment
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.shares import wilson

MEASURES = {
    "reward": "mean reward",
    "accuracy": "accuracy",
    "miss_rate": "misses",
    "false_alarm_rate": "false alarms",
    "citation_accuracy": "citation accuracy",
    "valid_action_rate": "valid actions",
}


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


class Judge:
    """A case's right answer is the legal action that the environment rewards most."""

    def __init__(self, environment: AuditEnvironment, cases: Sequence[Case]) -> None:
        self._environment = environment
        self.cases = cases
        self._rewards: list[dict[Action | None, float]] = [{} for _ in cases]
        self._play(
            [(at, action) for at, case in enumerate(cases) for action in case.legal_actions()]
        )
        self.answers = [
            max(case.legal_actions(), key=known.__getitem__)
            for case, known in zip(cases, self._rewards, strict=True)
        ]

    def outcomes(self, actions: Sequence[Action | None]) -> np.ndarray:
        """Return (cases, MEASURES) for the first cases, with NaN where a measure does not apply."""
        self._play(
            [(at, action) for at, action in enumerate(actions) if action not in self._rewards[at]]
        )
        return np.array([self._outcome(at, action) for at, action in enumerate(actions)])

    def agrees_with(self, other: AuditEnvironment) -> bool:
        """Whether another environment gives these same cases, and rewards their actions alike."""
        if other.cases([case.seed for case in self.cases]) != list(self.cases):
            return False
        other_rewards = Judge(other, self.cases)._rewards
        pairs = zip(self._rewards, other_rewards, strict=True)
        return all(theirs.items() <= ours.items() for ours, theirs in pairs)

    def random_outcomes(self) -> np.ndarray:
        """Return the exact mean outcomes of a uniform draw from the legal actions."""
        return np.array(
            [
                np.mean([self._outcome(at, action) for action in case.legal_actions()], axis=0)
                for at, case in enumerate(self.cases)
            ]
        )

    def constants(self) -> dict[str, np.ndarray]:
        """Return the outcomes of always taking each decision, with its best citation here."""
        citations = sorted({cited for case in self.cases for cited in case.citations()})
        best = {}
        for decision in DECISIONS:
            candidates = (
                self.outcomes([Action(case.target_id, decision, cited) for case in self.cases])
                for cited in citations
            )
            best[decision] = max(candidates, key=lambda outcomes: outcomes[:, 0].sum())
        return best

    def _play(self, pairs: Sequence[tuple[int, Action | None]]) -> None:
        rewards = self._environment.rewards([(self.cases[at], action) for at, action in pairs])
        for (at, action), reward in zip(pairs, rewards, strict=True):
            self._rewards[at][action] = reward

    def _outcome(self, at: int, action: Action | None) -> list[float]:
        known = self._rewards[at]
        answer = self.answers[at]
        decision = action.action_type if action else None
        is_violation = answer.action_type == FLAG
        return [
            known[action],
            decision == answer.action_type,
            decision == APPROVE if is_violation else np.nan,
            np.nan if is_violation else decision == FLAG,
            action == answer if is_violation else np.nan,
            action is not None,
        ]


def estimates(outcomes: np.ndarray) -> dict[str, Estimate | None]:
    """Estimate each measure. It is None if it applies to none of these cases."""
    found: dict[str, Estimate | None] = dict.fromkeys(MEASURES)
    for measure, column in zip(MEASURES, outcomes.T, strict=True):
        values = column[~np.isnan(column)]
        if len(values):
            bounds = interval(resampled_means(values)) if measure == "reward" else wilson(values)
            found[measure] = _rounded(values.mean(), *bounds)
    return found


def _rounded(*numbers: float) -> Estimate:
    return Estimate(*(round(float(number), 6) for number in numbers))


def gap_closed(policy: np.ndarray, constant: np.ndarray, oracle: np.ndarray) -> Estimate | None:
    """Estimate how much of the oracle's lead over the constant the policy has, case by case.

    It is None unless the oracle clearly beats the constant.
    """
    gains = np.stack([policy - constant, oracle - constant], axis=1)
    resampled = resampled_means(gains)
    if interval(resampled[:, 1])[0] <= 0:
        return None
    resampled = resampled[resampled[:, 1] > 0]
    value = gains[:, 0].sum() / gains[:, 1].sum()
    bounds = interval(resampled[:, 0] / resampled[:, 1])
    return _rounded(value, *bounds)
