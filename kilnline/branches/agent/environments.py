"""From a task's description to its environment."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from kilnline.branches.agent.audit.environment import AuditEnvironment, AuditGame
from kilnline.branches.agent.connections import Connections
from kilnline.branches.agent.data.settings import AUDIT
from kilnline.branches.agent.data.store import Task
from kilnline.branches.agent.text.environment import TextEnvironment
from kilnline.branches.agent.text.example import Treasure
from kilnline.config.runtime import Runtime


def builtin_game(task: str, level: str) -> Callable[[], Any]:
    return partial(AuditGame, level) if task == AUDIT else Treasure


@contextmanager
def open_environment(task: Task, runtime: Runtime) -> Iterator[Any]:
    """Connect to the task's source, and yield an `AuditEnvironment` or a `TextEnvironment`."""
    builtin = builtin_game(task.task, task.level)
    with closing(Connections(task.source, builtin, runtime)) as connections:
        if task.task == AUDIT:
            yield AuditEnvironment(connections, task.questions)
        else:
            yield TextEnvironment(connections, task)
