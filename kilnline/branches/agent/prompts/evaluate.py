"""The model before and after REINFORCE on the held-out rows, beside the best constant reply."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kilnline.branches.agent.actions import as_text
from kilnline.branches.agent.data.store import prompt_params, read_rows
from kilnline.branches.agent.prompts.reward import Reward
from kilnline.branches.agent.prompts.rows import COLUMN, Row
from kilnline.branches.agent.reporting import (
    AFTER,
    BEFORE,
    reward_change,
    reward_curves,
    reward_headline,
    shown_cases,
    standing,
)
from kilnline.branches.agent.saved import load_policy, scoring_precision
from kilnline.branches.agent.settings import EvaluateSettings
from kilnline.core.code import is_ours, loaded_modules
from kilnline.core.table_files import column_name
from kilnline.engine.memory import in_batches
from kilnline.project.fingerprint import digest
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Cell, Chart, Evaluation, Item, Sample, Table

_COMMONEST = 6  # of a model's replies and of a field's values, which are tried as constants
_MOST_CONSTANTS = 32  # since a reward may be slow
_MOST_LISTED = 100  # values in the reply that lists them all
_OFTEN_CUT_OFF = 0.1


class Replies(NamedTuple):
    """What one policy answered to each held-out row."""

    texts: list[str]
    rewards: np.ndarray
    cut_off_rate: float = 0.0


def evaluate_rows(
    dataset: Path, rows: list[Row], model: Path, settings: EvaluateSettings, device: torch.device
) -> tuple[Evaluation, dict[str, Any], list[Any], list[Any]]:
    """Return the evaluation, its metrics, and the observations and answers for users' metrics."""
    reward_name = prompt_params(dataset)["reward"]
    reward = Reward(reward_name)

    def rewarded(texts: list[str], cut_off_rate: float = 0.0) -> Replies:
        return Replies(texts, np.array(list(map(reward, texts, rows))), cut_off_rate)

    def reply(*, before: bool) -> Replies:
        policy = load_policy(model, before=before).to(device)
        prompts = [row.prompt for row in rows]
        with scoring_precision(model, device):
            batches = in_batches(policy.write_greedily, prompts, settings.batch_size)
            written = [tokens for batch in batches for tokens in batch]
        is_cut_off = [tokens[-1] != policy.encoder.end for tokens in written]
        return rewarded(list(map(policy.encoder.decode, written)), float(np.mean(is_cut_off)))

    after = reply(before=False)
    before = reply(before=True)
    candidates = constant_replies(read_rows(dataset, "train"), [after.texts, before.texts])
    constants = (rewarded([text] * len(rows)) for text in candidates)
    best = max(constants, key=lambda replies: replies.rewards.sum())
    always = f"always {_shortened(best.texts[0])!r}"

    policies = {AFTER: after, BEFORE: before, always: best}
    scores = {name: _scores(replies) for name, replies in policies.items()}
    names = [always, BEFORE, AFTER]
    bars = {"reward": [scores[name]["reward"] for name in names]}
    evaluation = Evaluation(
        headline=reward_headline(after.rewards),
        verdict=_verdict(policies, always, len(candidates)),
        tables=[_table(scores)],
        charts=[
            Chart("Held-out reward", "policy", "mean reward", names, bars),
            *reward_curves(model, {always: scores[always]["reward"]}),
        ],
        item_metric="reward",
        items=[
            Item(_digest(row.fields), "all", float(value))
            for row, value in zip(rows, after.rewards, strict=True)
        ],
        samples=_transcripts(rows, policies, settings.transcripts),
        conditions={"reward function": _identity(reward_name)},
    )
    metrics = scores[AFTER] | {"before_reinforce": scores[BEFORE], "best_constant": scores[always]}
    return evaluation, metrics, [row.fields for row in rows], after.texts


def constant_replies(training: Sequence[Row], replies: Iterable[Sequence[str]]) -> list[str]:
    """Return the replies that may earn much without reading the prompt.

    No search can try every text. The models' own commonest replies have the format that the reward
    asks for, and a field's commonest values are the likeliest answers. A list of all of a field's
    values finds out a reward that only looks for the answer somewhere in the reply.
    """
    fields: dict[str, Counter[str]] = defaultdict(Counter)
    for row in training:
        for key, value in row.fields.items():
            if column_name(key) != COLUMN:
                fields[key][as_text(value)] += 1
    candidates = [""]
    for texts in replies:
        candidates += _commonest(Counter(texts), _COMMONEST)
    for values in sorted(fields.values(), key=len):  # answers repeat more than identifiers do
        candidates += _commonest(values, _COMMONEST)
        candidates.append(" ".join(_commonest(values, _MOST_LISTED)))
    return list(dict.fromkeys(candidates))[:_MOST_CONSTANTS]


def _commonest(counts: Counter[str], count: int) -> list[str]:
    return [text for text, _ in counts.most_common(count)]


def _shortened(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:37]}..."


def _scores(replies: Replies) -> dict[str, Any]:
    low, high = interval(resampled_means(replies.rewards))
    means = {
        "reward": replies.rewards.mean(),
        "reward_low": low,
        "reward_high": high,
        "cut_off_rate": replies.cut_off_rate,
    }
    counts = {"rows": len(replies.texts), "different_replies": len(set(replies.texts))}
    return counts | {key: round(float(mean), 6) for key, mean in means.items()}


def _table(scores: dict[str, dict[str, Any]]) -> Table:
    columns = ["policy", "rows", "mean reward", "95% interval", "different replies", "cut off"]
    rows: list[list[Cell]] = [
        [
            name,
            found["rows"],
            round(found["reward"], 3),
            "{reward_low:.3f} to {reward_high:.3f}".format(**found),
            found["different_replies"],
            round(found["cut_off_rate"], 3),
        ]
        for name, found in scores.items()
    ]
    return Table("Held-out rows", columns, rows)


def _verdict(policies: dict[str, Replies], always: str, tried: int) -> str:
    after = policies[AFTER]
    decimals = reward_headline(after.rewards).decimals
    sentences = [
        reward_change(policies[BEFORE].rewards, after.rewards),
        f"The best of {tried} constant replies, {always}, gets "
        f"{policies[always].rewards.mean():.{decimals}f}.",
        standing(after.rewards, {name: policies[name].rewards for name in (BEFORE, always)}),
    ]
    for name in (BEFORE, AFTER):
        if policies[name].cut_off_rate >= _OFTEN_CUT_OFF:
            sentences.append(
                f"{policies[name].cut_off_rate:.0%} of the replies {name} were cut off at "
                "agent.train.max_action_tokens, and rewarded as they stood."
            )
    return " ".join(sentences)


def _transcripts(rows: list[Row], policies: dict[str, Replies], count: int) -> list[Sample]:
    samples = []
    for at, note in shown_cases(policies[AFTER].rewards, count):
        parts = [rows[at].text]
        for name in (BEFORE, AFTER):
            replies = policies[name]
            parts.append(f"{name}, with a reward of {replies.rewards[at]:g}:\n{replies.texts[at]}")
        samples.append(Sample(f"{rows[at].place}{note}", "\n\n".join(parts)))
    return samples


def _identity(reward: str) -> str:
    """Name the function and hash its code, since scores under other rewards do not compare."""
    modules = loaded_modules(Path.cwd(), [reward.partition(":")[0]])
    hashes = sorted(module.hash for name, module in modules.items() if not is_ours(name))
    return f"{reward} {_digest(hashes)}"


def _digest(value: Any) -> str:
    return digest(value)[:16]
