"""Starts a stage's ranks under torchrun, or takes their places from Slurm."""

import itertools
import logging
import os
import re
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.processes import available_cores, is_rank
from kilnline.core.progress import say
from kilnline.engine.memory import HALVINGS, NeedsSmallerMicroBatches
from kilnline.engine.ranks import MEETING_VARIABLE, world_size


def placed(runtime: Runtime) -> Runtime:
    """Return `runtime` with the processes and nodes that torchrun or Slurm has given this stage."""
    # SLURM_NTASKS would not do: a batch script has it too, and there only one process runs.
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if not is_rank() and (tasks > 1 or runtime.nodes > 1):
        address = runtime.rendezvous or _slurm_address()
        if tasks == 1:
            return replace(runtime, node_rank=_node_rank(runtime), rendezvous=address)
        if runtime.processes > 1:
            return _task_as_node(runtime, tasks, address)
        _make_task_a_rank(tasks, address)
    if is_rank():
        return replace(runtime, processes=world_size(), nodes=1, node_rank=0)
    return runtime


def _node_rank(runtime: Runtime) -> int:
    if int(os.environ.get("SLURM_NNODES", 1)) > 1:
        return int(os.environ.get("SLURM_NODEID", runtime.node_rank))
    return runtime.node_rank


def _task_as_node(runtime: Runtime, tasks: int, address: str) -> Runtime:
    """Each task of the `srun` stands for a node, and starts that node's ranks."""
    if tasks != int(os.environ.get("SLURM_STEP_NUM_NODES", tasks)):
        raise KilnlineError(
            f"runtime.processes is {runtime.processes}, but srun starts several tasks on "
            "a node too. Set it to 1, or give srun --ntasks-per-node=1."
        )
    node_rank = int(os.environ["SLURM_PROCID"])
    return replace(runtime, nodes=tasks, node_rank=node_rank, rendezvous=address)


def _make_task_a_rank(tasks: int, address: str) -> None:
    """Set the variables that torchrun would have set, from Slurm's."""
    host, _, port = address.rpartition(":")
    os.environ["MASTER_ADDR"] = host
    os.environ["MASTER_PORT"] = port
    os.environ["RANK"] = os.environ["SLURM_PROCID"]
    os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    os.environ["WORLD_SIZE"] = str(tasks)


def _slurm_address() -> str:
    """Return where the ranks meet: at the job's first node, on a port that differs by job."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # of gpu[03-05,09],big1
    job = int(os.environ.get("SLURM_JOB_ID", 0))
    host = os.environ.get("MASTER_ADDR") or first
    port = os.environ.get("MASTER_PORT") or 20_000 + job % 10_000
    return f"{host}:{port}"


def launch_ranks(runtime: Runtime, module_and_arguments: list[str]) -> None:
    """Run a module in every rank. If one runs out of memory, start all of them again."""
    for halvings in itertools.count():
        if runtime.nodes == 1:  # other nodes' launchers could not know to start again
            os.environ[HALVINGS] = str(halvings)
        try:
            with tempfile.TemporaryDirectory() as private:
                return _launch(runtime, module_and_arguments, Path(private))
        except NeedsSmallerMicroBatches:
            say("train: starting the ranks again, with each step in twice as many micro-batches")


def _meet_privately(folder: Path) -> list[str]:
    """torchrun's options for one machine, whose ranks then meet in files that only this user sees.

    torch's usual store has no login, and listens on every interface whatever address it is given.
    """
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    os.environ[MEETING_VARIABLE] = f"file://{folder / 'ranks'}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    return [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder / 'launcher'}",
        "--local-addr=127.0.0.1",
    ]


def _launch(runtime: Runtime, module_and_arguments: list[str], private: Path) -> None:
    from torch.distributed import DistError, run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, available_cores() // runtime.processes)))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    if runtime.nodes == 1:
        meeting = _meet_privately(private)
    else:
        host, _, port = (runtime.rendezvous or "").rpartition(":")
        meeting = [
            f"--node-rank={runtime.node_rank}",
            f"--master-addr={host}",
            f"--master-port={port}",
            f"--rdzv-conf=timeout={int(runtime.timeout_seconds)}",
        ]
    options = [f"--nnodes={runtime.nodes}", f"--nproc-per-node={runtime.processes}"]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # torchrun would undo nohup
        options.append("--signals-to-handle=SIGTERM,SIGINT,SIGQUIT")
    try:
        run.run(run.parse_args([*options, *meeting, "--module", *module_and_arguments]))
    except ChildFailedError as failure:
        raise _rank_error(failure, runtime) from None
    except SignalException:
        raise KeyboardInterrupt from None
    except DistError as error:
        raise KilnlineError(
            f"the nodes did not meet at {runtime.rendezvous} ({str(error).splitlines()[0]}). "
            "Start every node, and check runtime.rendezvous and runtime.node_rank."
        ) from None


def _rank_error(failure: Any, runtime: Runtime) -> KilnlineError:
    """Name the rank that caused torchrun's `ChildFailedError`."""
    statuses = [process.exitcode for process in failure.failures.values()]
    if runtime.nodes == 1 and NeedsSmallerMicroBatches.status in statuses:
        return NeedsSmallerMicroBatches()
    # A rank that a signal killed is the cause; the others only lost their peer.
    killed = [
        (rank, process)
        for rank, process in failure.failures.items()
        if process.exitcode < 0 and process.exitcode != -signal.SIGTERM
    ]
    rank, first = killed[0] if killed else failure.get_first_failure()
    cause = f"was killed by {first.signal_name()}" if first.exitcode < 0 else "failed (see above)"
    return KilnlineError(
        f"training rank {rank} {cause}. Run again to resume from the last checkpoint."
    )
