"""Choosing between the snapshot in RAM and the checkpoints on disk, and loading the one that a job starts from."""

from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from plait.checkpoint.checkpointer import Checkpointer
from plait.checkpoint.coordination import all_or_fail
from plait.checkpoint.history.health import Health
from plait.checkpoint.history.job import JobHistory
from plait.checkpoint.history.lineage import state_digest
from plait.checkpoint.history.record import History
from plait.checkpoint.history.search import ROLLED_BACK_BEFORE, CheckpointSearch
from plait.checkpoint.loading.preview import ResumePreview, preview_resume
from plait.checkpoint.loading.resume import newest_step, open_run
from plait.checkpoint.trainer_state import TrainerState
from plait.errors import Notify, PlaitError
from plait.parallel.group import Group
from plait.snapshot.ownership import ShmDirectories, resumable_by
from plait.snapshot.recovery import Snapshot, newest_fragment, newest_snapshot, whole_slots
from plait.snapshot.shm_directory import ShmDirectory
from plait.snapshot.slots import SlotMetadata

_BORROW_SECONDS = 1.0


class Start(NamedTuple):
    survey: CheckpointSearch
    progress: TrainerState | None  # None means a new run.
    slot: tuple[int, SlotMetadata] | None = None  # If the state came from this rank's own slot.
    ema: Tensor | None = None  # If it came from a checkpoint.
    saved_step: int | None = None  # If that checkpoint lies where the run saves.


def resume(
    job: JobHistory, directories: ShmDirectories, checkpointer: Checkpointer, identity: str, has_ema: bool
) -> Start:
    """A collective."""
    history, peers, notify = job.history, checkpointer.peers, checkpointer.notify
    survey = open_run(checkpointer.settings, history, peers, notify)
    # A machine with a folder of its own may lack the record that names the source.
    is_borrowed = any(peers.gather_json(directories.source.path != directories.working.path))
    with ExitStack() as held:
        snapshot = None
        if is_readable := not is_borrowed or _borrow(directories.source, peers, held):
            snapshot = newest_snapshot(directories.source, peers, resumable_by(history))
        if snapshot and snapshot.metadata.identity != identity:
            raise PlaitError(
                f"RAM holds step {snapshot.step} of another model for {history.folder}. Give that model, or use "
                f"another --output-dir, or discard it with `plait checkpoint free {history.folder}`."
            )
        if snapshot and not _is_overtaken(snapshot, survey, peers):
            slot_metadata, buffers = snapshot.slot_metadata, checkpointer.buffers
            if not (
                cause := _why_not_loaded(snapshot, survey, checkpointer, directories.source if is_borrowed else None)
            ):
                slot = snapshot.load(buffers)
                notify(f"loaded the snapshot of step {slot_metadata.step} from RAM")
                if survey.names_own:
                    notify(ROLLED_BACK_BEFORE)
                return Start(survey, slot_metadata.progress(), slot=(slot, slot_metadata))
            notify(f"the snapshot of step {slot_metadata.step} {cause}, so it goes to disk first")
            files, rotate = checkpointer.model_files, survey.rollback is None
            snapshot.persist(job.destination, peers, notify, files, history, rotate=rotate)
            survey = CheckpointSearch(checkpointer.settings, history, peers)
    ema = torch.empty_like(checkpointer.buffers.master, device="cpu") if has_ema else None
    progress = checkpointer.resume(ema, survey)
    step = progress.step if progress else 0
    if snapshot and progress and step < snapshot.step and not survey.rollback:
        return resume(
            job, directories, checkpointer, identity, has_ema
        )  # A newer checkpoint was damaged, and is set aside.
    if not is_readable and (history.reached or 0) > step and not survey.rollback:
        notify(
            f"warning: the run had come as far as step {history.reached}, but another folder's job or its savers still "
            f"use the snapshots in {directories.source.path}, so this one goes on from step {step}"
        )
    elif is_readable and not snapshot and not survey.rollback:
        _mind_later_steps(history, directories.source, step, peers, notify)
    if progress is None:
        return Start(survey, None)
    found = survey.present.found.get(step)
    is_saved = found is not None and found.digest == state_digest(progress.trainer)
    return Start(survey, progress, ema=ema, saved_step=step if is_saved else None)


def peek(survey: CheckpointSearch) -> ResumePreview | None:
    """What `resume` would take, as far as one machine can tell before the job has ranks."""
    on_disk, history = preview_resume(survey), survey.history
    if survey.rollback:
        return on_disk
    in_ram = whole_slots(ShmDirectory.noted_by(history.folder), resumable_by(history))
    for (step, _, _, rank), (_, slot_metadata, slots, _) in sorted(in_ram.items(), key=lambda it: it[0], reverse=True):
        if rank == 0 and step > survey.newest_step:  # The model's files lie beside the first rank's slots.
            with suppress(OSError):  # The savers of the last job may be freeing them, having written the step.
                if files := slots.model_files():
                    return ResumePreview(step, slot_metadata.trainer, files)
    return on_disk


def _borrow(shm: ShmDirectory, peers: Group, held: ExitStack) -> bool:
    """Keep the jobs of the folder that owns these snapshots from starting while they are read."""
    # Ranks that look at once would see each other's looking as use, but only for an instant.
    if not all(peers.gather_json(shm.wait_until_idle(_BORROW_SECONDS))):
        return False
    held.callback(shm.release)
    all_or_fail(peers, lambda: shm.hold() if shm.exists() else None)
    return True


def _is_overtaken(snapshot: Snapshot, survey: CheckpointSearch, peers: Group) -> bool:
    later = [step for step in survey.usable(survey.present) if step > snapshot.step]
    return newest_step(survey.settings, survey.history.folder, peers, later) is not None


def _why_not_loaded(
    snapshot: Snapshot, survey: CheckpointSearch, checkpointer: Checkpointer, borrowed: ShmDirectory | None
) -> str | None:
    if survey.rollback:
        return "is not where the run goes on from"
    if Health.of(snapshot.slot_metadata.trainer, snapshot.step).is_failing:
        return "may have diverged"  # Only a checkpoint has the measure of its weights.
    if borrowed:
        return f"stays in {borrowed.path} for the folder that took it (see `plait checkpoint list`)"
    return None if snapshot.fits(checkpointer.buffers) else "has another layout"


def _mind_later_steps(history: History, shm: ShmDirectory, resumed_step: int, peers: Group, notify: Notify) -> None:
    step, absent = newest_fragment(shm, peers, resumable_by(history))
    folder = history.folder
    if step and absent and not resumed_step:
        raise PlaitError(
            f"RAM holds step {step} of {folder} but nothing of its ranks {absent}, and there is no checkpoint. Start "
            f"the job on all of its machines; to start again from step 0, run `plait checkpoint free {folder}` on each."
        )
    if step > resumed_step:
        notify(f"RAM holds step {step} of only some ranks, so that snapshot is discarded")
    elif history.reached and history.reached > resumed_step:
        notify(
            f"the run had come as far as step {history.reached}, but neither the disk nor this RAM has a snapshot or "
            f"checkpoint of it after step {resumed_step}"
        )
