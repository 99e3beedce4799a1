"""The stages of dvc.yaml and their edges, as DVC resolves them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from pathlib import Path

from kilnline.core.errors import KilnlineError
from kilnline.project.producers import circular
from kilnline.runs.repository import open_repository, pipeline_stages


@dataclass(frozen=True)
class Node:
    name: str
    description: str
    upstream: tuple[str, ...]
    inputs: tuple[Path, ...]  # the files and folders that it reads, relative to the project
    outputs: tuple[Path, ...]
    uncached: tuple[Path, ...]  # the outputs that git holds instead of DVC's cache
    downloads: bool
    uses_device: bool
    # DVC does not know all that it reads, so it is never taken from the cache.
    always_runs: bool = False


Graph = dict[str, Node]  # every stage comes after those that it depends on


def read_graph(folder: Path) -> Graph:
    def inside(entries: list) -> tuple[Path, ...]:
        paths = (Path(entry.fs_path) for entry in entries if entry.protocol == "local")
        return tuple(path.relative_to(top) for path in paths if path.is_relative_to(top))

    nodes = {}
    with open_repository(folder) as repo:
        top = Path(repo.root_dir)
        stages = pipeline_stages(repo)
        for name, stage in stages.items():
            meta = stage.meta if isinstance(stage.meta, dict) else {}
            parents = [] if stage.frozen else repo.index.graph.successors(stage)
            nodes[name] = Node(
                name=name,
                description=stage.desc or "",
                upstream=tuple(parent.name for parent in parents if parent.path == stage.path),
                inputs=inside(stage.deps),
                outputs=inside(stage.outs),
                uncached=inside([out for out in stage.outs if not out.use_cache]),
                downloads=bool(meta.get("downloads")),
                uses_device=bool(meta.get("uses_device")),
            )
    return _in_order(nodes)


def after_producers(graph: Graph, branch: str, producers: Iterable[str]) -> Graph:
    """With the branch's link stage waiting for the stages that make what the branch reads."""
    link = graph[f"link@{branch}"]
    upstream = tuple(dict.fromkeys([*link.upstream, *producers]))
    for name in upstream:
        if link.name in up_to(graph, name):
            raise circular(name, branch)
    return _in_order(graph | {link.name: replace(link, upstream=upstream, always_runs=True)})


def _in_order(nodes: Graph) -> Graph:
    order = TopologicalSorter({name: node.upstream for name, node in nodes.items()})
    return {name: nodes[name] for name in order.static_order()}


def up_to(graph: Graph, target: str | None) -> Graph:
    """The stages that `target` needs. `train` stands for every branch's `train@BRANCH`."""
    if not target:
        return graph
    needed = {name for name in graph if target in (name, name.partition("@")[0])}
    if not needed:
        raise KilnlineError(f"target: no stage {target!r}. Choose from {', '.join(graph)}.")
    for node in reversed(graph.values()):
        if node.name in needed:
            needed.update(node.upstream)
    return {name: node for name, node in graph.items() if name in needed}
