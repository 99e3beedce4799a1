"""Source -> corpus."""

from kilnline.core.files import atomic_folder
from kilnline.project.stage import Stage
from kilnline.text.settings import Settings
from kilnline.text.sources.ingest import ingest


def run(stage: Stage[Settings]) -> None:
    with atomic_folder(stage.paths.dataset) as folder:
        counts = ingest(stage.settings.source, stage.settings.data, folder)
    print(f"{counts['train']:,} training and {counts['val']:,} validation documents")
