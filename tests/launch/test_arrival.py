"""Telling a task of a job from a command that only has a task's variables, and waiting for the other tasks."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch.distributed as dist

from plait.errors import PlaitError
from plait.host import waiting
from plait.launch import rendezvous
from tests.launch.test_clusters import free_port
from tests.ranks import run_on_ranks

STEP = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
PTY = {"SLURM_PTY_PORT": "40000", "SLURM_PTY_WIN_COL": "80", "SLURM_PTY_WIN_ROW": "24"}
ASK = "from plait.launch.launcher import outside_world_size as size; print(size(), size())"


@pytest.mark.parametrize(
    ("variables", "script", "size"),
    [
        pytest.param(PTY, 'set -m; "$@"; true', None, id="typed-in-the-shell"),
        pytest.param(PTY, 'exec "$@"', 2, id="the-task-itself"),
        pytest.param(PTY, '"$@"; true', 2, id="in-the-tasks-script"),
        pytest.param(PTY | {"SLURM_PROCID": "1"}, 'set -m; "$@"; true', 2, id="another-task"),
        pytest.param({}, 'set -m; "$@"; true', 2, id="no-terminal"),
    ],
)
def test_only_a_command_typed_in_sruns_shell_runs_alone(variables, script, size):
    """`set -m` is the job control of an interactive shell."""
    command = ["bash", "-c", f"export SLURM_TASK_PID=$$; {script}", "task", sys.executable, "-c", ASK]
    options = {"capture_output": True, "text": True, "timeout": 60, "start_new_session": True}
    done = subprocess.run(command, env=os.environ | STEP | variables, **options)
    assert done.stdout == f"{size} {size}\n"
    assert done.stderr.count("srun --overlap") == (size is None)


def test_a_run_typed_in_sruns_shell_trains(new_run, monkeypatch):
    for name, value in (STEP | PTY | {"SLURM_JOB_ID": "7"}).items():
        monkeypatch.setenv(name, value)
    assert len(new_run("--max-steps 1 --sharding 2").train().metrics) == 1


def test_a_long_wait_is_told_of_until_it_ends(monkeypatch):
    monkeypatch.setattr(waiting, "FIRST_NOTICE_SECONDS", 0.001)
    notices, heard = [], threading.Semaphore(0)
    with waiting.waiting_for("the store", 600, lambda text: (notices.append(text), heard.release())):
        assert all(heard.acquire(timeout=60) for _ in range(3))
        (reminder,) = (thread for thread in threading.enumerate() if thread.name == "plait-waiting")
    reminder.join(60)
    assert not reminder.is_alive()
    assert all(text.startswith("waiting for the store: ") and text.endswith("of at most 600") for text in notices)


def test_a_ranks_variables_with_no_place_to_meet_get_one_message(monkeypatch):
    monkeypatch.setattr(rendezvous, "_share_cores", lambda: None)
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "2"})
    with pytest.raises(PlaitError, match="MASTER_ADDR is not set"):
        rendezvous.join_outside_job()


def join_once_the_first_has_spoken(port, log):
    """In a rank of our own launcher, which first leaves the job that it is in."""
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    os.environ["MASTER_PORT"], waiting.FIRST_NOTICE_SECONDS = str(port), 0.05
    with open(log, "a") as file:
        sys.stderr = file
        while rank and not os.path.getsize(log):
            time.sleep(0.01)
        rendezvous.join_outside_job()
        sys.stderr = sys.__stderr__
    rendezvous.leave_outside_job()


def test_a_rank_says_whom_it_waits_for(tmp_path):
    port, log = free_port(), tmp_path / "log"
    run_on_ranks(join_once_the_first_has_spoken, 2, port, str(log))
    assert log.read_text().startswith(f"waiting for all 2 ranks to meet at 127.0.0.1:{port} (this is rank 0; torchrun")
