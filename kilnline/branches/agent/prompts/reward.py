"""The user's reward function, called with checks."""

import copy
import reprlib

from kilnline.branches.agent.connections import is_number
from kilnline.branches.agent.prompts.rows import Row
from kilnline.core.errors import KilnlineError
from kilnline.core.plugins import load_plugin


class Reward:
    def __init__(self, name: str) -> None:
        self._plugin = load_plugin(name, "agent.data.reward")

    def __call__(self, completion: str, row: Row) -> float:
        try:
            value = self._plugin(completion, copy.deepcopy(row.fields))  # it may change its copy
        except KilnlineError as error:
            raise KilnlineError(f"{error}\n{_describe_call(completion, row)}") from None
        if hasattr(value, "tolist"):  # numpy's or torch's
            value = value.tolist()
        if not is_number(value):
            raise self._plugin.error(
                f"returned {reprlib.repr(value)}. Return one finite number for any completion.\n"
                + _describe_call(completion, row)
            )
        return float(value)


def _describe_call(completion: str, row: Row) -> str:
    return (
        f"The completion was {completion!r:.300}, and the row that of {row.place}, which has the "
        f"fields {list(row.fields)!r:.300}."
    )
