"""What the reports of all tasks share."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kilnline.branches.agent.reinforce import NOTHING_TO_LEARN
from kilnline.engine.history import TRAINING, TRAINING_FILE
from kilnline.scoring.bootstrap import interval, resampled_means
from kilnline.scoring.evaluation import Chart, Headline
from kilnline.scoring.rounding import decimals_for

AFTER = "after REINFORCE"
BEFORE = "before REINFORCE"


def reward_curves(model: Path, levels: Mapping[str, float]) -> list[Chart]:
    """Chart the reward over training. `levels` are baselines' held-out rewards, drawn flat."""
    training = TRAINING.read(model / TRAINING_FILE)

    def curve(title: str, entries: list[dict[str, float]], name: str) -> Chart:
        series = {name: [entry["reward"] for entry in entries]}
        for baseline, level in levels.items():
            series[f"{baseline}, held out"] = [level] * len(entries)
        return Chart(title, "step", "mean reward", [entry["step"] for entry in entries], series)

    return [
        curve("Reward while training", training["train"], "sampled actions"),
        curve("Reward on validation cases", training["validation"], "likeliest actions"),
    ]


def tie_warning(model: Path) -> str:
    """Return a sentence for the verdict if every step's rewards tied, or else nothing."""
    entries = TRAINING.read(model / TRAINING_FILE)["train"]
    always_tied = all(entry.get("tied_cases") == 1 for entry in entries)
    return NOTHING_TO_LEARN if always_tied else ""


def reward_headline(returns: np.ndarray) -> Headline:
    """Return the mean of the trained policy's held-out returns."""
    mean = float(returns.mean())
    decimals = decimals_for(mean, *interval(resampled_means(returns)))
    return Headline("mean reward", mean, lower_is_better=False, decimals=decimals)


def reward_change(before: np.ndarray, after: np.ndarray) -> str:
    """Say how REINFORCE changed the reward, given the returns on the same held-out cases."""
    low, high = interval(resampled_means(after))
    decimals = decimals_for(after.mean(), low, high)
    has_fallen = round(after.mean(), decimals) < round(before.mean(), decimals)
    verb = "fell" if has_fallen else "went"
    text = (
        f"Mean held-out reward {verb} from {before.mean():.{decimals}f} before REINFORCE to "
        f"{after.mean():.{decimals}f} after "
        f"(95% interval {low:.{decimals}f} to {high:.{decimals}f})."
    )
    _, most_gain = interval(resampled_means(after - before))
    if most_gain < 0:
        text += (
            " REINFORCE made the policy clearly worse. Try a lower agent.train.lr, or less of an "
            "entropy bonus."
        )
    return text


def standing(after: np.ndarray, baselines: Mapping[str, np.ndarray]) -> str:
    """Say which baselines the policy does not clearly beat, given returns on the same cases."""
    unbeaten = []
    for name, returns in baselines.items():
        least_gain, _ = interval(resampled_means(after - returns))
        if least_gain <= 0:
            unbeaten.append(name)
    if unbeaten:
        return f"The policy is not clearly better than these: {'; '.join(unbeaten)}."
    return "The policy is clearly better than each of them."


def shown_cases(rewards: np.ndarray, count: int) -> list[tuple[int, str]]:
    """Pick the first cases and then the worst, so that failures show too. Each has a note."""
    first = min((count + 1) // 2, len(rewards))
    worst = first + np.argsort(rewards[first:], kind="stable")[: count - first]
    return [(at, "") for at in range(first)] + [(int(at), ", among the worst") for at in worst]
