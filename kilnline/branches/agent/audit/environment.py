"""The audit as an environment: an episode is one decision on one case."""

from collections.abc import Sequence

from kilnline.branches.agent.audit.cases import (
    APPROVE,
    FLAG,
    Action,
    Case,
    parse_action,
    read_action,
)
from kilnline.branches.agent.audit.generator import generate
from kilnline.branches.agent.audit.prompts import SYSTEM, describe
from kilnline.branches.agent.audit.varied import generate_varied
from kilnline.branches.agent.connections import STATE, Connections, Message, is_number, reset, step
from kilnline.branches.agent.data.settings import VARIED
from kilnline.branches.agent.environment import Environment, Episode, Prompt, Step
from kilnline.branches.agent.replies import unread_in_reply
from kilnline.core.errors import Wording

RIGHT_DECISION = RIGHT_CITATION = 0.5
FALSE_ALARM = -1.0
MISS = -5.0
INVALID = MISS  # so that no policy gains by writing nonsense
MAX_REGULATIONS = 32
_UNREAD_FIX = Wording(
    "to have it read, move it into `account_metadata`, or set agent.data.task to text"
)
_OBSERVED = ("transactions", "account_metadata", "retrieved_regs")


def grade(action: Action, answer: Action) -> float:
    if action.target_id != answer.target_id:
        return INVALID
    if action.action_type == answer.action_type:
        is_cited = action.regulation_citation == answer.regulation_citation
        return RIGHT_DECISION + RIGHT_CITATION if is_cited else RIGHT_DECISION
    if action.action_type == FLAG:
        return FALSE_ALARM
    is_miss = action.action_type == APPROVE and answer.action_type == FLAG
    return MISS if is_miss else 0.0


def prompt_of(case: Case, questions: Sequence[Sequence[str]] = ()) -> Prompt:
    return Prompt(SYSTEM, (describe(case, questions),), case.legal_texts())


class AuditGame:
    """The builtin cases, in the form that a user's own class has."""

    def __init__(self, level: str) -> None:
        self._generate = generate_varied if level == VARIED else generate
        self._tier: str | None = None

    def reset(self, seed: int) -> Message:
        case, self._answer = self._generate(seed)
        self._observation = case.observation
        self._tier = case.tier
        return {"observation": self._observation, "reward": None, "done": False}

    def step(self, action: Message) -> Message:
        reward = grade(read_action(action), self._answer)
        return {"observation": self._observation, "reward": reward, "done": True}

    def state(self) -> Message:
        return {"current_tier": self._tier}


class AuditEnvironment(Environment):
    """Its cases may come from a stranger, so every reply is checked."""

    system = SYSTEM

    def __init__(self, connections: Connections, questions: Sequence[Sequence[str]] = ()) -> None:
        self.connections = connections
        self.questions = questions

    def advance(self, episodes: Sequence[Episode]) -> list[Step]:
        if not episodes[0].actions:
            cases = self.cases([episode.seed for episode in episodes])
            return [
                Step(describe(case, self.questions), case.legal_texts(), None, False, detail=case)
                for case in cases
            ]
        cases = [episode.steps[0].detail for episode in episodes]
        actions = [
            parse_action(episode.actions[0], case.target_id)
            for episode, case in zip(episodes, cases, strict=True)
        ]
        rewards = self.rewards(list(zip(cases, actions, strict=True)))
        return [
            Step("", (), reward, True, is_valid=action is not None)
            for reward, action in zip(rewards, actions, strict=True)
        ]

    def cases(self, seeds: Sequence[int]) -> list[Case]:
        replies = self.connections.exchange([[reset(seed), STATE] for seed in seeds])
        if self.notes is not None:
            for start, _ in replies:
                self.notes.update(unread_in_reply(start, _OBSERVED, _UNREAD_FIX))
        return [
            Case(seed, str(state.get("current_tier") or "all"), self._observation(start, seed))
            for seed, (start, state) in zip(seeds, replies, strict=True)
        ]

    def rewards(self, pairs: Sequence[tuple[Case, Action | None]]) -> list[float]:
        """Play each action on its case. None is an invalid one: penalised, and never sent."""
        scripts = [[reset(case.seed), step(action._asdict())] for case, action in pairs if action]
        replies = iter(self.connections.exchange(scripts))
        rewards = []
        for case, action in pairs:
            if action is None:
                rewards.append(INVALID)
            else:
                start, end = next(replies)
                rewards.append(self._reward(case, start, end))
        return rewards

    def _reward(self, case: Case, start: Message, end: Message) -> float:
        error = self.connections.error
        if self._observation(start, case.seed) != case.observation:
            raise error(
                f"seed {case.seed} gave another case than before. Use a server that honours the "
                "seed; if its cases have changed, run `dvc repro -f ingest@agent`"
            )
        if not end.get("done", True):
            raise error(
                f"the episode of seed {case.seed} was not done after its decision, and an audit "
                "has only one. Return `done: true`, or set agent.data.task to text"
            )
        if not is_number(end.get("reward")):
            raise error(f"a step on seed {case.seed} had no reward. Reward every decision")
        return float(end["reward"])

    def _observation(self, reply: Message, seed: int) -> Message:
        match reply.get("observation"):
            case {
                "transactions": list(transactions),
                "account_metadata": {"target_id": str()},
                "retrieved_regs": list(regulations),
            } if (
                all(isinstance(row, dict) and is_number(row.get("amount")) for row in transactions)
                and all(isinstance(text, str) for text in regulations)
                and len(regulations) <= MAX_REGULATIONS
            ):
                return {key: reply["observation"][key] for key in _OBSERVED}
        raise self.connections.error(
            f"seed {seed} gave no audit case. An observation needs transactions with amounts, "
            f"account_metadata with a target_id, and up to {MAX_REGULATIONS} retrieved_regs as "
            "text. For any other environment, set agent.data.task to text"
        )
