"""What makes a model card fit to publish: the Hub's metadata, and no local paths."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from kilnline.scoring.evaluation import Headline
from kilnline.scoring.tables import escape_markdown

# Among a model's params: the keys that name its starting model, and those that the Hub's has.
_START_KEYS = ("checkpoint", "chat_model")
_COMMIT_KEYS = ("checkpoint_commit", "chat_model_commit", "commit")
_HUB_DATASET = re.compile(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)")
_MIXED_WITH = " + "  # between the sources of a mixture
_PATH = re.compile(r"[\w~./][^<>|\\\n]*")  # which leaves out tokens such as </s>
_BRANCH_MODEL = re.compile(r"data/(?P<branch>[^/]+)/(export|model/steps/(?P<step>\d+))")
# The folders of a path from the root, the home or the working folder, within Markdown.
_LEADING_FOLDERS = re.compile(r"(?<![\w/:;.])(\\~|\.\.?)?/([^\s/|]+/)*(?=[^\s/|])")


def front_matter(
    folder: Path, manifest: Mapping[str, Any], headline: Headline, task: str | None
) -> str:
    """Return the YAML block with which the Hub files a model. `task` is the Hub's pipeline tag.

    It has no licence, since only the model's owner can choose one.
    """
    from huggingface_hub import EvalResult, ModelCardData  # slow, and only an export needs it

    is_language_model = (folder / "tokenizer.json").is_file()
    if is_language_model:
        task = "text-generation"
    sources = manifest["dataset"]["source"].split(_MIXED_WITH)
    datasets = [match[1] for match in map(_HUB_DATASET.match, sources) if match]
    data = ModelCardData(
        library_name="transformers" if is_language_model else "pytorch",
        pipeline_tag=task,
        tags=["kilnline", manifest["branch"]],
        base_model=_hub_start(manifest).partition("@")[0] or None,
        datasets=list(dict.fromkeys(datasets)) or None,
    )
    if task and headline.value is not None:
        data.model_name = f"kilnline {manifest['branch']} model"
        result = EvalResult(
            task_type=task,
            dataset_type=datasets[0] if len(datasets) == len(sources) == 1 else "custom",
            dataset_name="held-out data",
            metric_type=re.sub(r"\W+", "_", headline.name.lower()),
            metric_name=headline.name,
            metric_value=float(headline.value),
        )
        data.eval_results = [result]
    return f"---\n{data.to_yaml()}\n---"


def without_local_paths(markdown: str, manifest: Mapping[str, Any]) -> str:
    """Shorten each local path to its last part, since a user's folders are nobody's business."""
    sources = manifest["dataset"]["source"].split(_MIXED_WITH)
    texts = {*sources, *_texts(manifest["params"])}
    hub_start = _hub_start(manifest)
    for text in sorted(texts, key=lambda text: (-len(text), text)):
        is_remote = "://" in text or text == hub_start
        if "/" in text and _PATH.fullmatch(text) and not is_remote:
            markdown = markdown.replace(escape_markdown(text), escape_markdown(_short_name(text)))
    # A verdict may also name a path that is in no param, such as that of an earlier run's start.
    return _LEADING_FOLDERS.sub("", markdown)


def _short_name(path: str) -> str:
    """Return a path's last part, or for a branch's model, the name by which params know it."""
    model = _BRANCH_MODEL.fullmatch(path)
    if model is None:
        return PurePosixPath(path).name or path
    return f"{model['branch']}@{model['step']}" if model["step"] else model["branch"]


def _hub_start(manifest: Mapping[str, Any]) -> str:
    """Return the name of the Hub's model that training started from, or "" if there is none."""
    model = manifest["params"].get("model", {})
    if not any(model.get(key) for key in _COMMIT_KEYS):
        return ""
    name = next(model[key] for key in _START_KEYS if model.get(key))
    return name.removeprefix("hf://")


def _texts(value: Any) -> Iterator[str]:
    """Yield all the text in nested params, with their keys, which in a mixture are sources."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _texts([*value.keys(), *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
