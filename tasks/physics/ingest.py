"""Source -> scene store."""

from kilnline.core.files import atomic_folder
from kilnline.physics.settings import Settings
from kilnline.physics.sources.ingest import ingest
from kilnline.project.stage import Stage


def run(stage: Stage[Settings]) -> None:
    with atomic_folder(stage.paths.dataset) as folder:
        ingest(stage.settings.source, stage.settings.data, stage.runtime, folder)
