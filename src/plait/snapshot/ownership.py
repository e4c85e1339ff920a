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
from plait.snapshot.shm_directory import Origin, ShmDirectory, read_run_id
from plait.snapshot.slots import Label


class Areas(NamedTuple):
    working: ShmDirectory
    source: ShmDirectory  # To resume from. If it is another than `working`, it is only read.


def resumable_by(history: History) -> Accepts:
    run_id = read_run_id(history.folder)

    def accepts(origin: Origin, label: Label) -> bool:
        return run_id is not None and origin.run_id == run_id and history.includes(label.trainer, label.step)

    return accepts


def choose_areas(history: History, job: str, peers: Group, notify: Notify) -> Areas:
    """A collective. Machines that share the run's folder must agree on a name, since its record has room for one."""
    noted, default = ShmDirectory.noted_by(history.folder), ShmDirectory.named_after(history.folder)
    views = all_or_fail(peers, lambda: [noted.exists(), *(_is_taken(area, history) for area in (noted, default))])
    has_noted, noted_is_taken, default_is_taken = map(any, zip(*views, strict=True))
    if has_noted and not noted_is_taken and not history.is_copy:
        return Areas(noted, noted)
    notices = all_or_fail(peers, lambda: list(_name_others(history, {noted.path, default.path})))
    for notice in dict.fromkeys(notice for its in notices for notice in its):
        notify(notice)
    working = ShmDirectory(default.path.with_name(f"{default.path.name}-{job}")) if default_is_taken else default
    return Areas(working, noted if has_noted else working)


def _is_taken(area: ShmDirectory, history: History) -> bool:
    """Whether it holds what a job of this folder must not overwrite."""
    if not area.exists() or (origin := area.any_origin()) is None:
        return False
    slots, accepts = whole_slots(area).values(), resumable_by(history)
    if origin.run_id == read_run_id(history.folder) and not (history.is_copy or origin.is_elsewhere(history.folder)):
        return not all(accepts(origin, label) for origin, label, _, _ in slots)
    if not history.is_copy and origin.is_superseded(area, read_record(history.folder)):
        return False
    return bool(slots) or area.in_use()


def _name_others(history: History, paths: set[Path]) -> Iterator[str]:
    accepts = resumable_by(history)
    for area in map(ShmDirectory, sorted(paths)):
        if not _is_taken(area, history) or area.in_use():
            continue
        if others := [it for it in whole_slots(area).values() if not accepts(it[0], it[1])]:
            origin, label, _, _ = max(others, key=lambda slot: slot[1].step)
            yield (
                f"warning: RAM holds step {label.step} of a run in {origin.locate() or origin.folder}, which is not in "
                f"this folder's history, as after a copy, a move or a restore. It is kept, and not used. Save it with "
                f"`plait checkpoint persist {area.path} DIR`, or discard it with `plait checkpoint free {area.path}`"
            )
