"""Making room around a save. Keepers pool what they see first: one machine alone cannot tell what is committed."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from plait.checkpoint.catalog import REPLACED, SET_ASIDE, UNFINISHED, Catalog, Folder, final_name
from plait.checkpoint.coordination import CLAIM, all_or_fail
from plait.checkpoint.format.manifest import MANIFEST
from plait.checkpoint.global_view import Pooled, check_files, pool
from plait.checkpoint.history.health import Health, spared
from plait.checkpoint.history.lineage import Lineage, written_for
from plait.checkpoint.history.locations import check_claim
from plait.checkpoint.trainer_state import TrainerState
from plait.errors import Damage, Notify, PlaitError
from plait.parallel.group import Group
from plait.storage.store import Store


def find(store: Store, step: int, peers: Group) -> Folder | None:
    """This rank's folder of a step, if it has one."""
    found: list[Folder | None] = []
    all_or_fail(peers, lambda: found.append(Catalog(store).at(step)))
    return found[0]


def finish_commit(folder: Folder | None, pooled: Pooled, is_leader: bool, peers: Group) -> None:
    """A crash may have come when the manifest was on some machines only, or before a folder had its name."""

    def finish() -> None:
        if is_leader and folder and pooled.reader and (folder.is_partial or UNFINISHED in folder.sizes):
            folder.commit(pooled.manifest_bytes if folder.problem else None, pooled.manifest.step)

    all_or_fail(peers, finish)


def set_aside(store: Store, step: int, is_leader: bool, peers: Group, prefix: str = SET_ASIDE) -> str:
    def move() -> str | None:
        folder = Catalog(store).at(step) if is_leader else None
        return folder.set_aside(step, prefix) if folder else None

    return next(filter(None, all_or_fail(peers, move)), store.location)


def is_saved(store: Store, progress: TrainerState, is_leader: bool, peers: Group, notify: Notify) -> bool:
    """Whether this very step is stored and whole. Replacing it could only put it at risk."""
    lineage = Lineage.of(progress.trainer)
    all_or_fail(peers, lambda: check_claim(store, lineage) if lineage and not peers.index else None)
    folder = find(store, progress.step, peers)
    if any(all_or_fail(peers, lambda: folder is not None and not folder.is_ours)):
        raise PlaitError(f"cannot save step {progress.step}: its folder in {store.location} was not written by Plait")
    try:
        if (pooled := pool(folder, peers)) is None:
            return False
        check_files(pooled, list(pooled.manifest.files), peers)
    except Damage as damage:
        notify(f"{damage}; that damaged checkpoint is set aside as {set_aside(store, progress.step, is_leader, peers)}")
        return False
    stored, given = pooled.manifest.trainer.get("record"), peers.gather_json(progress.trainer.get("record"))[0]
    if stored and given and stored != given:
        raise PlaitError(
            f"{pooled.name} is another run's, and is left untouched; give each run its own --checkpoint-dir"
        )
    finish_commit(folder, pooled, is_leader, peers)
    return True


def begin_replacement(store: Store, progress: TrainerState, is_leader: bool, peers: Group) -> None:
    """If this very step is stored in a lossy form, make way for the exact one."""
    with suppress(Damage):
        pooled = pool(find(store, progress.step, peers), peers)
        record = peers.gather_json(progress.trainer.get("record"))[0]
        if pooled and pooled.manifest.losses and pooled.manifest.trainer.get("record") == record:
            set_aside(store, progress.step, is_leader, peers, REPLACED)


def end_replacement(store: Store, is_leader: bool, peers: Group) -> bool:
    """Remove a lossy checkpoint whose exact form was committed, or else put it back. Says whether there was one."""
    names = all_or_fail(peers, lambda: [name for name in store.folders() if name.startswith(REPLACED)])
    steps = {int(step) for its in names for name in its if (step := name.removeprefix(REPLACED)).isdecimal()}

    def is_committed(step: int) -> bool:
        return (folder := Catalog(store).at(step)) is not None and _is_committed(folder)

    def end(step: int, is_replaced: bool) -> None:
        lossy = Folder(store, f"{REPLACED}{step}")
        if MANIFEST not in lossy.sizes:
            if lossy.is_unfinished:
                lossy.clear()
        elif is_replaced:
            lossy.retire()
        else:
            if (attempt := Catalog(store).at(step)) and attempt.is_unfinished:
                attempt.clear()
            lossy.move(final_name(step))

    for step in sorted(steps):
        is_replaced = any(all_or_fail(peers, partial(is_committed, step)))
        all_or_fail(peers, partial(end, step, is_replaced) if is_leader else lambda: None)
    return bool(steps)


def clear_unfinished(store: Store, up_to: int, is_leader: bool, peers: Group) -> None:
    """Remove what crashes left of this step and earlier ones."""
    unfinished: dict[Folder, int] = {}

    def survey() -> list[int]:
        if not is_leader:
            return []
        catalog = Catalog(store)
        for claim in (name for name in catalog.names if name.startswith(CLAIM)):
            store.remove_folder(claim)
        unfinished.update({folder: step for step, folder in _removable(catalog, up_to) if _is_unfinished(folder)})
        return list(unfinished.values())

    def committed() -> list[int]:
        folders = _removable(Catalog(store), up_to) if is_leader and doubtful else []
        return [step for step, folder in folders if step in doubtful and _is_committed(folder)]

    doubtful = {step for steps in all_or_fail(peers, survey) for step in steps}
    elsewhere = {step for steps in all_or_fail(peers, committed) for step in steps}
    all_or_fail(peers, lambda: _each(Folder.clear, unfinished, but=elsewhere))


def rotate(store: Store, newest: int, limit: int, is_leader: bool, peers: Group, notify: Notify) -> None:
    """Keep `limit` of the run's own checkpoints, counting back from the one just committed.

    Beyond those stay the steps that the run was rolled back to, the last from before a divergence, and any with a
    damaged manifest.
    """
    mine: dict[Folder, int] = {}

    def survey() -> tuple[list[dict[str, Any]], list[int]]:
        if not is_leader or (last := (catalog := Catalog(store)).at(newest)) is None or not _is_committed(last):
            return [], []
        lineage = Lineage.of(last.manifest.trainer)
        folders = ((step, folder) for step, folder in _removable(catalog, newest) if _is_committed(folder))
        mine.update({folder: step for step, folder in folders if _is_own(folder, step, lineage, newest)})
        healths = [Health.of(folder.manifest.trainer, step).model_dump() for folder, step in mine.items()]
        named = [lineage.resume_from.step] if lineage and lineage.resume_from else []
        return healths, [*lineage.kept, *named] if lineage else []

    surveys = all_or_fail(peers, survey)
    by_step = {health["step"]: Health(**health) for healths, _ in surveys for health in healths}
    steps = sorted(by_step)
    kept = {*steps[-limit:], *(step for _, rolled_back_to in surveys for step in rolled_back_to)}
    sound = spared(by_step[steps[-1]], [by_step[step] for step in steps[:-1]]) - kept if steps else set()
    if sound:
        names = ", ".join(map(final_name, sorted(sound)))
        notify(f"warning: the run may have diverged, so {names} is kept beyond --save-total-limit")
    all_or_fail(peers, lambda: _each(Folder.retire, mine, but=kept | sound))


def _is_own(folder: Folder, step: int, lineage: Lineage | None, newest: int) -> bool:
    trainer = folder.manifest.trainer
    other = Lineage.of(trainer)
    return lineage.owns(other, written_for(trainer), step, newest) if lineage else other is None


def _each(act: Callable[[Folder], None], steps: dict[Folder, int], but: Collection[int]) -> None:
    for folder, step in steps.items():
        if step not in but:
            act(folder)


def _removable(catalog: Catalog, up_to: int) -> list[tuple[int, Folder]]:
    """A link leads to files that the user keeps elsewhere."""
    return [(step, it) for step, it in catalog.folders if step <= up_to and not catalog.store.is_link(it.name)]


def _is_unfinished(folder: Folder) -> bool:
    try:
        return folder.is_unfinished
    except PermissionError:
        return False


def _is_committed(folder: Folder) -> bool:
    try:
        return folder.problem is None
    except (PlaitError, PermissionError):  # A newer Plait's, or an archived one, is not ours to remove.
        return False
