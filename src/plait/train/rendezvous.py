"""Joining the other ranks of a job, whether we started them, or torchrun or Slurm did."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from plait.errors import PlaitError

# Machines may finish downloading and tokenizing hours apart. Collectives run on other groups, with their own limit.
_ARRIVAL_TIMEOUT = timedelta(hours=24)


@contextmanager
def outside_job() -> Iterator[None]:
    if "RANK" not in os.environ:
        _translate_slurm()
    _share_cores()
    dist.init_process_group("gloo", timeout=_ARRIVAL_TIMEOUT)
    yield
    dist.barrier()  # Leaving early could reset connections that slower ranks still read from.
    dist.destroy_process_group()


def join_local_job(listener: int | None) -> None:
    """Rank 0 serves the store on `listener`, a loopback socket: left to itself, a store listens on every interface."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    _share_cores()
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), world_size, rank == 0, master_listen_fd=listener
    )
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)


def ranks_share_a_gpu() -> bool:
    """Tests set this to run real NCCL on a machine with one card."""
    return os.environ.get("PLAIT_SHARE_GPU") == "1"


def claim_device(kind: str) -> torch.device:
    if kind == "cpu":
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if ranks_share_a_gpu():  # NCCL refuses two ranks on one card unless it takes them for two machines.
        os.environ.update(NCCL_HOSTID=f"rank-{index}", NCCL_IB_DISABLE="1")
        index = 0
    elif count == 1 and "SLURM_PROCID" in os.environ:  # srun may show each task its own GPU alone.
        index = 0
    if index >= count:
        raise PlaitError(f"this machine has {count} GPUs but more ranks; start one rank per GPU")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _share_cores() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(max(1, int(chosen)) if chosen.isdigit() else share)


def _translate_slurm() -> None:
    env = os.environ
    env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=env["SLURM_STEP_NUM_TASKS"], LOCAL_RANK=env["SLURM_LOCALID"])
    # Slurm writes the tasks per node as "8(x4)" or "8,7".
    env.setdefault("LOCAL_WORLD_SIZE", env["SLURM_STEP_TASKS_PER_NODE"].split(",")[0].partition("(")[0])
    env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))
    if "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        try:
            env["MASTER_ADDR"] = subprocess.check_output(command, text=True, timeout=60).split()[0]
        except (OSError, subprocess.SubprocessError) as error:
            raise PlaitError(f"cannot ask Slurm for the job's first node ({error}); set MASTER_ADDR") from None
