"""The `runtime` section of params.yaml."""

import os
from dataclasses import dataclass
from typing import Any, Literal

from kilnline.config.schema import setting
from kilnline.core.errors import KilnlineError, SettingError
from kilnline.core.packages import has_extra, install_advice

RUN_VARIABLE = "KILNLINE_RUN"  # a named run tells its stages its name
RUN_MARK = "<!-- run -->"  # where it writes that name, in its own copy of a cached report


@dataclass(frozen=True)
class Runtime:
    """How work is run. No stage depends on these, so changing them reruns nothing."""

    device: Literal["cpu", "cuda", "mps"] | None = setting(
        None, "auto: a CUDA card if there is one, or else the CPU; mps only if named"
    )
    workers: int | None = setting(None, "processes that prepare data; auto: all cores", at_least=1)
    cluster: str | None = setting(None, "a Dask scheduler's address, to prepare data there")
    progress: bool = setting(True, "show progress")
    checkpoint_seconds: float = setting(30.0, "time between checkpoints; 0: every step", at_least=0)
    memory_gigabytes: float | None = setting(
        None, "GiB of the device that training plans for; auto: all that is free", above=0
    )
    tensorboard: bool = setting(True, "write curves to .kilnline/tensorboard")
    parallelism: Literal["ddp", "fsdp"] = setting("ddp", "fsdp: processes share out the weights")
    processes: int = setting(1, "training processes on each node", at_least=1)
    nodes: int = setting(1, "machines that train together", at_least=1)
    node_rank: int = setting(0, "this machine's number; node 0 writes the outputs", at_least=0)
    rendezvous: str | None = setting(None, "HOST:PORT of node 0, for several nodes")
    timeout_seconds: float = setting(600.0, "how long a rank waits for the others", above=0)
    server_seconds: float = setting(
        30.0, "how long to wait for an environment server or a Dask scheduler", above=0
    )
    server_connections: int = setting(
        8, "the most connections from a process to an environment server", at_least=1
    )
    nightly_cron: str = setting("0 2 * * *", "schedule of the pipeline/nightly deployment")
    nightly_timezone: str = setting("UTC", "IANA time zone of that schedule")

    def __post_init__(self) -> None:
        if self.cluster and not has_extra("cluster"):
            raise SettingError("cluster", f"needs Dask. {install_advice('cluster')}")
        if self.node_rank >= self.nodes:
            raise SettingError("node_rank", f"must be below nodes ({self.nodes}). Count from 0.")
        is_given = any(name in os.environ for name in ("SLURM_JOB_ID", "MASTER_ADDR"))
        has_port = (self.rendezvous or "").rpartition(":")[2].isdigit()
        if self.nodes > 1 and not has_port and (self.rendezvous or not is_given):
            raise SettingError("rendezvous", "several nodes need it. Set it to node 0's HOST:PORT.")

    @property
    def ranks(self) -> int:
        return self.processes * self.nodes

    def require_fit(self, train: Any, key: str) -> None:
        """Refuse what the `train` section at `key` asks if these processes cannot do it."""
        rows = train.batch_size
        micro_batches = self.ranks * train.accumulation
        is_trainer = getattr(train, "engine", None) == "hf"
        # Our engine takes micro-batches of unequal size; the Trainer does not.
        if rows < micro_batches or (is_trainer and rows % micro_batches):
            raise KilnlineError(
                f"{key}.batch_size: {rows} rows cannot be shared by {self.ranks} processes with "
                f"accumulation {train.accumulation}. Use a multiple of {micro_batches}."
            )
        is_sharded = self.ranks > 1 and self.parallelism == "fsdp"
        if is_trainer and (train.keep == "best" or is_sharded):
            raise KilnlineError(
                f"{key}.engine: hf lacks `keep: best` and `parallelism: fsdp`. Set it to ours."
            )
