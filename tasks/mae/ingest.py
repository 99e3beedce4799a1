"""Source -> raw chips."""

from kilnline.core.files import atomic_folder
from kilnline.mae.settings import Settings
from kilnline.mae.sources.ingest import ingest
from kilnline.project.stage import Stage


def run(stage: Stage[Settings]) -> None:
    with atomic_folder(stage.paths.dataset) as folder:
        found = ingest(stage.settings.source, stage.settings.data, folder)
    kind = "synthetic chips" if found["synthetic"] else "chips"
    print(f"{found['train']:,} training and {found['val']:,} validation {kind}")
    for reason, count in found["left_out"].items():
        print(f"left out: {count:,} {reason}")
