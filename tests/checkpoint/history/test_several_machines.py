"""The ranks agree about a run's history, also where each machine has a folder of its own."""

import shutil
from pathlib import Path

import torch.distributed as dist

from plait.snapshot.shm_directory import ShmDirectory
from tests.checkpoint.history.mishaps import steps_in
from tests.ranks import run_on_ranks
from tests.snapshot.toy import Toy, await_savers


def live_through_it_all(top):
    """A toy checks every element that it resumes."""
    rank, resumed = dist.get_rank(), []
    folder, moved, copy = (Path(top, f"{name}-{rank}") for name in ("run", "moved", "copy"))

    def job(folder, layout=None, **settings):
        toy = Toy(folder, layout or {"sharding": 2}, flash_steps=1, save_steps=2, **settings)
        resumed.append(toy.step)
        return toy

    def crash(toy, folder):
        toy.manager._saver.await_write()
        toy.crash()
        await_savers(folder)
        dist.barrier()

    toy = job(folder, compress="int4").train(3)
    if rank == 1:
        shutil.rmtree(ShmDirectory.of(folder).path, ignore_errors=True)
    folder.rename(moved)
    crash(toy.train(4), moved)
    shutil.copytree(moved, copy)
    job(copy).train(5).finish()
    job(moved, {"pp": 2}).train(6).finish()
    for last in (7, 9):
        crash(job(moved, resume_from=moved / "checkpoint-4", save_total_limit=1).train(last), moved)
    return resumed, steps_in(moved), steps_in(moved, "abandoned-checkpoint-"), folder.exists()


def test_a_move_a_cleared_ram_a_copy_another_layout_and_a_rollback(tmp_path):
    assert run_on_ranks(live_through_it_all, 2, str(tmp_path)) == [[[0, 4, 4, 4, 7], [4, 8], [6], False]] * 2
