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

from kilnline.config.runtime import Runtime
from kilnline.core.errors import KilnlineError
from kilnline.core.processes import available_cores, is_rank
from kilnline.core.progress import say
from kilnline.engine.memory import HALVINGS, NeedsSmallerPieces
from kilnline.engine.ranks import MEETING_VARIABLE, world_size


def placed(runtime: Runtime) -> Runtime:
    """`runtime` as the launcher has it. Each task of an `srun` is a rank, or else a whole node."""
    given = os.environ
    # SLURM_NTASKS would not do: a batch script has it too, and there only one process runs.
    tasks = int(given.get("SLURM_STEP_NUM_TASKS", 1))
    if not is_rank() and (tasks > 1 or runtime.nodes > 1):
        address = runtime.rendezvous or _given_address()
        if tasks == 1:
            place = int(given.get("SLURM_NODEID", runtime.node_rank))
            place = place if int(given.get("SLURM_NNODES", 1)) > 1 else runtime.node_rank
            return replace(runtime, node_rank=place, rendezvous=address)
        if runtime.processes > 1:
            if tasks != int(given.get("SLURM_STEP_NUM_NODES", tasks)):
                raise KilnlineError(
                    f"runtime.processes is {runtime.processes}, but srun starts several tasks on "
                    "a node too. Set it to 1, or give srun --ntasks-per-node=1."
                )
            place = int(given["SLURM_PROCID"])
            return replace(runtime, nodes=tasks, node_rank=place, rendezvous=address)
        given["MASTER_ADDR"], _, given["MASTER_PORT"] = address.rpartition(":")
        given["RANK"], given["LOCAL_RANK"] = given["SLURM_PROCID"], given["SLURM_LOCALID"]
        given["WORLD_SIZE"] = str(tasks)
    return replace(runtime, processes=world_size(), nodes=1, node_rank=0) if is_rank() else runtime


def _given_address() -> str:
    """The first node, on a port that differs by job."""
    given = os.environ
    nodes = given.get("SLURM_STEP_NODELIST") or given.get("SLURM_JOB_NODELIST", "")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # of gpu[03-05,09],big1
    port = given.get("MASTER_PORT") or 20_000 + int(given.get("SLURM_JOB_ID", 0)) % 10_000
    return f"{given.get('MASTER_ADDR') or first}:{port}"


def launch_ranks(runtime: Runtime, module_and_arguments: list[str]) -> None:
    for halvings in itertools.count():
        if runtime.nodes == 1:  # other nodes' launchers could not know to start again
            os.environ[HALVINGS] = str(halvings)
        try:
            with tempfile.TemporaryDirectory() as private:
                return _launch(runtime, module_and_arguments, Path(private))
        except NeedsSmallerPieces:
            say("train: starting the ranks again, with each step in twice as many pieces")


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
        statuses = [one.exitcode for one in failure.failures.values()]
        if runtime.nodes == 1 and NeedsSmallerPieces.status in statuses:
            raise NeedsSmallerPieces from None
        # A rank that a signal killed is the cause; the others only lost their peer.
        killed = [
            (rank, one)
            for rank, one in failure.failures.items()
            if one.exitcode < 0 and one.exitcode != -signal.SIGTERM
        ]
        rank, first = killed[0] if killed else failure.get_first_failure()
        cause = (
            f"was killed by {first.signal_name()}" if first.exitcode < 0 else "failed (see above)"
        )
        raise KilnlineError(
            f"training rank {rank} {cause}. Run again to resume from the last checkpoint."
        ) from None
    except SignalException:
        raise KeyboardInterrupt from None
    except DistError as error:
        raise KilnlineError(
            f"the nodes did not meet at {runtime.rendezvous} ({str(error).splitlines()[0]}). "
            "Start every node, and check runtime.rendezvous and runtime.node_rank."
        ) from None
