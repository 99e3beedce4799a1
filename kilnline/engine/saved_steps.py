"""The weights that `train.save_every` keeps along the way.

While a run trains, they lie beside its checkpoints, where they outlive an interruption. When it
ends, each becomes a model folder of its own inside the run's, as in model/steps/200.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from kilnline.core.errors import KilnlineError
from kilnline.core.files import atomic_file
from kilnline.core.locations import SAVED_STEPS
from kilnline.engine.checkpoints import Checkpoints
from kilnline.engine.learner import changing_tensors
from kilnline.engine.ranks import Ranks
from kilnline.engine.snapshots import Writer, read_alone


class SavedSteps:
    """Those of the run whose checkpoints lie in `folder`. With `every` at 0, there are none."""

    def __init__(self, folder: Path, every: int) -> None:
        self._files = Checkpoints(folder / SAVED_STEPS)
        self._every = every

    def up_to(self, done: int) -> range:
        """Return the steps whose weights a run has kept, once it has taken `done` steps."""
        return range(self._every, done + 1, self._every) if self._every else range(0)

    def is_due(self, done: int) -> bool:
        return done in self.up_to(done)

    def are_complete(self, done: int) -> bool:
        """Whether a run may go on from step `done`, and still end with all of them."""
        return all(self._files.at(step) for step in self.up_to(done))

    def save(self, done: int, model: nn.Module, ranks: Ranks) -> None:
        """Keep the model's present weights. If they are sharded, every rank must call this."""
        if ranks.rank == 0:
            self._files.folder.mkdir(exist_ok=True)
            # A resumed run takes some steps again, and on another device their bits differ.
            self._files.remove(done)
        writer = Writer(self._files, ranks)
        writer.save(done, changing_tensors(model), {}, spared=self.up_to(done))
        writer.wait()  # so that no checkpoint is ever ahead of these

    def copy_from(self, other: "SavedSteps", done: int) -> None:
        """Take over those of a related run, from whose step `done` this one goes on."""
        for step in self.up_to(done):
            source = other._file(step)
            self._files.remove(step)
            with atomic_file(self._files.folder / source.name) as scratch:
                shutil.copyfile(source, scratch)

    def write_models(
        self, model: nn.Module, done: int, output: Path, save: Callable[[Path], None]
    ) -> None:
        """Give `model` each step's weights in turn, and `save` it to a folder inside `output`.

        The model ends with the weights that it had.
        """
        steps = self.up_to(done)
        if not steps:
            return
        tensors = changing_tensors(model)
        final = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        for step in steps:
            _load(tensors, read_alone(self._file(step)))
            folder = output / SAVED_STEPS / str(step)
            folder.mkdir(parents=True)
            save(folder)
        _load(tensors, final)

    def _file(self, step: int) -> Path:
        file = self._files.at(step)
        if file is None:
            raise KilnlineError(
                f"the weights of step {step} in {self._files.folder} are missing or damaged. Run "
                "again to train afresh."
            )
        return file


@torch.no_grad()
def _load(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(values[name])
