"""Which snapshots in RAM a run's folder may resume from, and which it may overwrite.

A copy of a folder may read the original's snapshots, but not change them. A folder that was restored from a backup may
do neither with those of later steps. Its job then works in another area, and they stay.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from plait.checkpoint.coordination import all_or_fail
from plait.checkpoint.history.record import History, read_record
from plait.errors import Notify
from plait.parallel.group import Group
from plait.snapshot.recovery import Accepts, whole_slots
from plait.snapshot.shm_directory import ShmDirectory, SnapshotMetadata, read_run_id
from plait.snapshot.slots import SlotMetadata


class ShmDirectories(NamedTuple):
    working: ShmDirectory
    source: ShmDirectory  # To resume from. If it is another than `working`, it is only read.


def resumable_by(history: History) -> Accepts:
    run_id = read_run_id(history.folder)

    def accepts(metadata: SnapshotMetadata, slot_metadata: SlotMetadata) -> bool:
        return (
            run_id is not None
            and metadata.run_id == run_id
            and history.includes(slot_metadata.trainer, slot_metadata.step)
        )

    return accepts


def choose_directories(history: History, job: str, peers: Group, notify: Notify) -> ShmDirectories:
    """A collective. Machines that share the run's folder must agree on a name, since its record has room for one."""
    noted, default = ShmDirectory.noted_by(history.folder), ShmDirectory.named_after(history.folder)
    views = all_or_fail(peers, lambda: [noted.exists(), *(_is_taken(shm, history) for shm in (noted, default))])
    has_noted, noted_is_taken, default_is_taken = map(any, zip(*views, strict=True))
    if has_noted and not noted_is_taken and not history.is_copy:
        return ShmDirectories(noted, noted)
    notices = all_or_fail(peers, lambda: list(_name_others(history, {noted.path, default.path})))
    for notice in dict.fromkeys(notice for its in notices for notice in its):
        notify(notice)
    working = ShmDirectory(default.path.with_name(f"{default.path.name}-{job}")) if default_is_taken else default
    return ShmDirectories(working, noted if has_noted else working)


def _is_taken(shm: ShmDirectory, history: History) -> bool:
    """Whether it holds what a job of this folder must not overwrite."""
    if not shm.exists() or (metadata := shm.any_metadata()) is None:
        return False
    slots, accepts = whole_slots(shm).values(), resumable_by(history)
    if metadata.run_id == read_run_id(history.folder) and not (
        history.is_copy or metadata.is_elsewhere(history.folder)
    ):
        return not all(accepts(metadata, slot_metadata) for metadata, slot_metadata, _, _ in slots)
    if not history.is_copy and metadata.is_superseded(shm, read_record(history.folder)):
        return False
    return bool(slots) or shm.in_use()


def _name_others(history: History, paths: set[Path]) -> Iterator[str]:
    accepts = resumable_by(history)
    for shm in map(ShmDirectory, sorted(paths)):
        if not _is_taken(shm, history) or shm.in_use():
            continue
        if others := [it for it in whole_slots(shm).values() if not accepts(it[0], it[1])]:
            metadata, slot_metadata, _, _ = max(others, key=lambda slot: slot[1].step)
            yield (
                f"warning: RAM holds step {slot_metadata.step} of a run in {metadata.locate() or metadata.folder}, "
                "which is not in this folder's history, as after a copy, a move or a restore. It is kept, and not "
                f"used. Save it with `plait checkpoint persist {shm.path} DIR`, or discard it with "
                f"`plait checkpoint free {shm.path}`"
            )
