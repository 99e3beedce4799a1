"""The part of the `text` section that the stages before training read."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from kilnline.config.schema import build, setting
from kilnline.core.errors import SettingError
from kilnline.core.locations import check_location
from kilnline.lm.start import StartSettings


@dataclass(frozen=True)
class DataSettings:
    document: Literal["line", "paragraph", "file"] = setting(
        "paragraph", "one document of plain text"
    )
    field: str = setting("text", "the key or column that holds the text; nested: doc.text")
    validation: str | None = setting(
        None, "a file or folder; auto: files so named, or 5% of the documents", path=True
    )
    hub_config: str | None = setting(None, "a Hub data set's configuration name")
    hub_validation_split: str | None = setting(
        None, "a Hub split to validate on; auto: one so named"
    )
    max_documents: int | None = setting(None, "read only this many; auto: all", at_least=2)
    separator: str | None = setting(None, "text that ends a document; it replaces `document`")
    max_characters: int = setting(100_000, "a longer document is cut", at_least=16, at_most=2**22)
    encoding: str | None = setting(None, "of text files; auto: UTF-8, or as a byte-order mark says")
    skip_corrupt: bool = setting(False, "skip and count corrupt documents instead of stopping")
    drop_duplicates: bool = setting(False, "keep only the first of equal documents")
    validation_megabytes: float = setting(2.0, "the most validation text", above=0)
    split_names: bool = setting(True, "hold out files with names such as valid.txt or test/a.txt")
    exclude: tuple[str, ...] = setting((), "patterns of files or folders to leave out")
    read_as_text: tuple[str, ...] = setting((), "more endings of plain text files, such as .py")
    chat: bool = setting(True, "train on a conversation's responses only; false: on it as text")
    prompt_field: str | None = setting(None, "a prompt's key or column; auto: the usual names")
    response_field: str | None = setting(None, "its response's key or column")
    rename: dict[str, str] = setting({}, "usual names for a conversation's own keys and roles")
    flatten_turns: bool = setting(False, "write tools, calls and reasoning into the turns' text")
    transform: str | None = setting(
        None, "a function that changes or drops each training document", plugin_or=()
    )
    options: dict[str, Any] = setting({}, "keyword arguments for `transform`")

    def __post_init__(self) -> None:
        if bool(self.prompt_field) != bool(self.response_field):
            raise SettingError("prompt_field", "it goes with response_field. Set both, or neither.")
        check_location(self.validation, "validation", hub=False)
        if self.separator == "":
            raise SettingError("separator", "is empty. Remove the key.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise SettingError(
                "encoding", f"found {self.encoding!r}. Give Python's name for it, such as cp1252."
            ) from None
        for ending in filter(None, self.read_as_text):  # "" stands for files without one
            if ending != ending.lower() or not ending.startswith("."):
                raise SettingError("read_as_text", "write each ending as in .py, in small letters.")


@dataclass(frozen=True)
class TokenizerSettings:
    vocab_size: int = setting(16_384, "256 bytes, 3 special tokens and the merges", at_least=259)
    file: str | None = setting(None, "a tokenizer.json to use instead of training one", path=True)
    sample_megabytes: float | None = setting(
        None, "text that the BPE trains on; auto: 2 for 1,000 tokens, at least 4", above=0
    )
    seed: int = setting(0, "seeds that sample", at_least=0)

    def __post_init__(self) -> None:
        check_location(self.file, "file", hub=False)


@dataclass(frozen=True)
class TokenizeSettings:
    block_size: int = setting(256, "tokens in a row", at_least=8, at_most=2**16)


@dataclass(frozen=True)
class WeightedSource:
    """One corpus of a mixture."""

    path: str = setting("", "anything that `source` takes")
    weight: float | None = setting(None, "its share of training; 0: it is only scored", at_least=0)
    data: dict[str, Any] = setting({}, "keys of `data` that differ for this corpus")

    def paths(self) -> list[str]:
        return [self.path, *filter(None, [self.data.get("validation")])]

    def settings(self, shared: DataSettings, key: str = "text.source") -> DataSettings:
        """Return `shared` with this corpus's keys, but without the whole mixture's `validation`."""
        return build(DataSettings, asdict(shared) | {"validation": None} | self.data, f"{key}.data")

    def __post_init__(self) -> None:
        for key in ("path", "weight"):
            if getattr(self, key) in ("", None):
                raise SettingError(key, "is missing. Write each as in {path: a.txt, weight: 3}.")


@dataclass(frozen=True)
class DataStages:
    source: str | tuple[WeightedSource, ...] = setting(
        "builtin",
        "builtin, a file or folder, hf://OWNER/NAME[@REVISION], or a mixture of those: "
        "[{path: P, weight: W}, ...]",
        path=True,
    )
    data: DataSettings = field(default_factory=DataSettings)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    tokenize: TokenizeSettings = field(default_factory=TokenizeSettings)
    model: StartSettings = field(default_factory=StartSettings)

    def modules(self) -> dict[str, list[str]]:
        """Return by stage the modules and plug-ins that it loads by name."""
        if isinstance(self.source, str):
            sections = [self.data]
        else:
            sections = [corpus.settings(self.data) for corpus in self.source]
        return {"ingest": [data.transform for data in sections if data.transform]}

    @property
    def mixture(self) -> list[tuple[str, float]]:
        """Each corpus with its weight. Only training reads these, so mixtures share token files."""
        if isinstance(self.source, str):
            return []
        return [(corpus.path, corpus.weight or 0.0) for corpus in self.source]

    def __post_init__(self) -> None:
        if isinstance(self.source, str):
            check_location(self.source, "source")
            return
        if not any(corpus.weight for corpus in self.source):
            raise SettingError("source", "no corpus has a weight above 0. Give one such a weight.")
        paths = [self.data.validation]
        for number, corpus in enumerate(self.source):
            check_location(corpus.path, "source")
            corpus.settings(self.data, f"text.source.{number}")  # which refuses bad keys
            if corpus.path in paths:
                raise SettingError("source", f"{corpus.path!r} is named twice. Name it once.")
            paths.append(corpus.path)
