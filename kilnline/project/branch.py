"""The interface between shared code and a kind of branch.

A `Kind`, such as text, is a bundle that says all that shared code needs to know about it. A
`Branch` is one use of a kind in a project, with a name and settings of its own.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from kilnline.config.layers import Layer, is_chosen
from kilnline.project.layout import Layout

if TYPE_CHECKING:
    from kilnline.config.runtime import Runtime
    from kilnline.core.locations import HubDataset
    from kilnline.engine.cost import Cost
    from kilnline.engine.settings import TrainSettings
    from kilnline.project.stage import Stage

# The stages after `link`, in order, each with the sections of its branch's params that it reads.
STAGES = {
    "ingest": ("source", "data"),
    "tokenizer": ("tokenizer",),
    "tokenize": ("tokenize",),
    "train": ("model", "train"),
    "evaluate": ("evaluate",),
    "export": ("export",),
    "report": (),
}
SECTIONS = tuple(section for sections in STAGES.values() for section in sections)


class BranchSettings(Protocol):
    """A frozen dataclass with one field for each of SECTIONS."""

    @property
    def train(self) -> "TrainSettings": ...

    def modules(self) -> dict[str, list[str]]:
        """By stage, the modules and plug-ins that it loads by name instead of by `import`."""


S = TypeVar("S", bound=BranchSettings)
StageFunction = Callable[["Stage[Any]"], None]


class Stages(NamedTuple):
    """Each function imports what it needs itself, so that its stage depends on nothing else."""

    ingest: StageFunction
    tokenizer: StageFunction
    tokenize: StageFunction
    train: StageFunction
    evaluate: StageFunction
    export: StageFunction
    report: StageFunction


class Budget(NamedTuple):
    """What `kilnline run --minutes` can spend on training one branch."""

    seconds: float
    flops: float
    corpus_tokens: float
    ranks: int


class Server(NamedTuple):
    url: str
    stages: tuple[str, ...]  # those that talk to it
    # Gives its replies to fixed requests, or None if they never repeat. The second argument asks
    # for one try only.
    sample: Callable[["Runtime", bool], Any]


class UrlList(NamedTuple):
    """A local table that lists files on web servers. Their URLs may be signed with secrets."""

    location: str
    urls: dict[str, str]  # each URL as it is listed, by its address without any secret
    content: Any  # what the table says apart from those secrets, as JSON would hold it


@dataclass(frozen=True, kw_only=True)
class Kind(Generic[S]):
    """All that shared code knows about a kind. Each optional part is absent by default."""

    name: str
    settings: type[S]
    stages: Stages
    # By stage, the dotted keys outside its own sections that it reads too.
    borrowed: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The report's explanations, by how the name of a score or a baseline starts.
    terms: Mapping[str, str] = field(default_factory=dict)

    # Checks that raise before any work starts: of the params alone, and of the starting model.
    check_params: Callable[["Branch[S]"], None] | None = None
    check_start: Callable[["Branch[S]", "Runtime"], None] | None = None
    # The memory and work of training, for numbers of so many bytes. None if it cannot be told.
    cost: Callable[["Branch[S]", int], "Cost | None"] | None = None
    # The values of dotted keys that make the best use of a budget, and the data's size for it.
    sized_for: Callable[["Branch[S]", Budget], dict[str, Any]] | None = None
    corpus_tokens: Callable[[Layout], int] | None = None

    # The kind of export that it can start from, if that is another kind's.
    starts_from: str | None = None
    takes_bare_weights: bool = False  # a starting model then needs no config.json
    # The files that ingest reads of a Hub data set, given its name in params, with their hashes.
    hub_files: Callable[["HubDataset", str, S], dict[str, str]] | None = None
    # The folders that `source` leads to, with the endings of the files that are read there.
    further_folders: Callable[[S], dict[str, tuple[str, ...]]] | None = None
    server: Callable[[S], Server | None] | None = None
    url_list: Callable[[S], UrlList | None] | None = None  # the URLs that ingest reads

    @property
    def start_kind(self) -> str:
        return self.starts_from or self.name

    def readable_keys(self, stage: str) -> tuple[str, ...]:
        return (*STAGES[stage], *self.borrowed.get(stage, ()))


@dataclass(frozen=True)
class Branch(Generic[S]):
    kind: Kind[S]
    settings: S
    paths: Layout
    layers: tuple[Layer, ...]  # that gave the settings, from the weakest to the strongest
    after: str | None = None  # the branch whose export it starts from

    @property
    def name(self) -> str:
        return self.paths.branch

    @property
    def has_start(self) -> bool:
        """Whether it starts from trained weights."""
        return any(is_chosen(layer.values, "model.checkpoint") for layer in self.layers)

    @property
    def server(self) -> Server | None:
        return self.kind.server(self.settings) if self.kind.server else None

    @property
    def url_list(self) -> UrlList | None:
        return self.kind.url_list(self.settings) if self.kind.url_list else None

    def is_chosen(self, key: str) -> bool:
        """Whether the user set this dotted key, instead of leaving it to the preset."""
        return is_chosen(self.layers[-1].values, key)

    def left_out_notes(self) -> list[str]:
        """Say which of the preset's values give way to another key of the user's."""
        notes = []
        for layer in self.layers:
            for cause in dict.fromkeys(layer.left_out.values()):
                keys = [key for key in layer.left_out if layer.left_out[key] == cause]
                notes.append(
                    f"{self.name}.{cause} is set, so {layer.name} gives no {', '.join(keys)}."
                )
        return notes
