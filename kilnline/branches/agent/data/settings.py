"""The part of the `agent` section that the stages before training read."""

from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import urlsplit

from kilnline.config.schema import NoSettings, setting
from kilnline.core.errors import SettingError
from kilnline.core.locations import BUILTIN, check_location
from kilnline.core.plugins import is_plugin

CLIENT = "kilnline.branches.agent.openenv.client"
AUDIT = "audit"
PROMPTS = "prompts"
FIXED = "fixed"
VARIED = "varied"
MESSAGE = "message"
_UNUSED_KEYS = {
    AUDIT: ("system", "prompt", "repeatable"),
    "text": ("questions",),
    PROMPTS: ("questions", "prompt", "repeatable"),
}


@dataclass(frozen=True)
class DataSettings:
    task: Literal["audit", "text"] = setting(AUDIT, "text: any environment, as a conversation")
    reward: str | None = setting(
        None,
        "NAME(completion, row) gives a number; `source` then holds prompts, whatever `task` is",
        plugin_or=(),
    )
    level: Literal["fixed", "varied"] = setting(
        FIXED, "builtin audit: varied gives each case its own names and thresholds"
    )
    held_out_cases: int = setting(
        1500, "cases to score on; of prompts, at most a fifth", at_least=6, at_most=10**6
    )
    warm_cases: int = setting(4000, "training cases for the tokenizer and warm start", at_least=20)
    questions: str | None = setting(None, "a .jsonl or .csv file, or hf://OWNER/NAME", path=True)
    hub_split: str = setting("train", "the split of a Hub data set of prompts or questions")
    max_questions: int = setting(1000, "read only this many questions", at_least=1)
    max_characters: int = setting(300, "a longer question or answer is cut here", at_least=1)
    hub_config: str | None = setting(None, "that Hub data set's configuration name")
    system: str | None = setting(None, "text, and prompts that have none: a system message")
    prompt: str | None = setting(
        None, "text: a template with {FIELD}s; auto: `prompt` and `messages`, or else JSON"
    )
    action_field: str = setting(
        MESSAGE, "text: the action's field for the text, unless a server's /schema needs others"
    )
    max_turns: int = setting(16, "text: where an episode is cut off", at_least=1)
    repeatable: bool | None = setting(
        None, "text: whether a seed and the actions fix an episode; auto: ingest tries it"
    )

    def __post_init__(self) -> None:
        task = PROMPTS if self.reward else self.task
        for key in _UNUSED_KEYS[task]:
            if getattr(self, key) is not None:
                other = "remove `reward`" if self.reward else "change `task`"
                raise SettingError(
                    key, f"the {task} task has no use for it. Remove it, or {other}."
                )
        if self.questions == BUILTIN:
            raise SettingError("questions", "there are no builtin questions. Remove the key.")
        check_location(self.questions, "questions")


@dataclass(frozen=True)
class TokenizerSettings:
    vocab_size: int = setting(640, "the small policy's BPE, before whole phrases", at_least=259)


def _check_server_url(source: str) -> None:
    try:
        url = urlsplit(source)
        is_server = url.scheme in ("http", "https", "ws", "wss") and url.hostname and url.port != 0
    except ValueError:
        is_server = False
    if not is_server:
        raise SettingError(
            "source",
            f"cannot read {source!r}. Write builtin, MODULE:NAME or a URL such as "
            "http://127.0.0.1:8000. A file or Hub data set of prompts also needs "
            "agent.data.reward, and one of the audit's questions goes in agent.data.questions.",
        )
    if "@" in url.netloc or url.query or url.fragment:
        raise SettingError(
            "source", "the URL is stored in outputs. Remove its password, query or fragment."
        )


@dataclass(frozen=True)
class DataStages:
    source: str = setting(
        BUILTIN,
        "builtin, an OpenEnv server's URL, a class as MODULE:NAME, or with data.reward a file of "
        "prompts or hf://OWNER/NAME",
        path=True,
    )
    data: DataSettings = field(default_factory=DataSettings)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    tokenize: NoSettings = field(default_factory=NoSettings)

    def modules(self) -> dict[str, list[str]]:
        """By stage, the modules and plug-ins that it loads by name."""
        if self.data.reward:
            return {"ingest": [self.data.reward]}
        if self.source == BUILTIN:
            return {}
        return {"ingest": [self.source if is_plugin(self.source) else CLIENT]}

    def __post_init__(self) -> None:
        is_in_process = self.source == BUILTIN or is_plugin(self.source)
        is_server = "://" in self.source and not self.source.startswith("hf://")
        if self.data.reward and (is_in_process or is_server):
            raise SettingError(
                "source",
                "this environment has rewards of its own, but agent.data.reward is set. Remove "
                "that, or give a file of prompts or hf://OWNER/NAME.",
            )
        if self.data.reward:
            check_location(self.source, "source")
        elif not is_in_process:
            _check_server_url(self.source)
