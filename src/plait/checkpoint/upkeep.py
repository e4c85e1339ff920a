"""Making room around a save. Keepers pool what they see first: one machine alone cannot tell what is committed."""

from collections.abc import Callable, Collection

from plait.checkpoint.catalog import UNFINISHED, Catalog, Folder
from plait.checkpoint.faults import Damage
from plait.checkpoint.pool import Pooled, check_files, pool
from plait.checkpoint.progress import Progress
from plait.checkpoint.store import Store
from plait.checkpoint.team import CLAIM, together
from plait.errors import Notify, PlaitError
from plait.parallel.group import Group


def find(store: Store, step: int, peers: Group) -> Folder | None:
    """This rank's folder of a step, if it has one."""
    found: list[Folder | None] = []
    together(peers, lambda: found.append(Catalog(store).at(step)))
    return found[0]


def finish_commit(folder: Folder | None, pooled: Pooled, keeper: bool, peers: Group) -> None:
    """A crash may have come when the manifest was on some machines only, or before a folder had its name."""

    def finish() -> None:
        if keeper and folder and pooled.reader and (folder.is_partial or UNFINISHED in folder.sizes):
            folder.commit(pooled.manifest_bytes if folder.problem else None, pooled.manifest.step)

    together(peers, finish)


def set_aside(store: Store, step: int, keeper: bool, peers: Group) -> str:
    def move() -> str | None:
        folder = Catalog(store).at(step) if keeper else None
        return folder.set_aside(step) if folder else None

    return next(filter(None, together(peers, move)), store.location)


def is_saved(store: Store, progress: Progress, keeper: bool, peers: Group, notify: Notify) -> bool:
    """Whether this very step is stored and whole. Replacing it could only put it at risk."""
    folder = find(store, progress.step, peers)
    if any(together(peers, lambda: folder is not None and not folder.is_ours)):
        raise PlaitError(f"cannot save step {progress.step}: its folder in {store.location} was not written by Plait")
    try:
        if (pooled := pool(folder, peers)) is None:
            return False
        check_files(pooled, list(pooled.manifest.files), peers)
    except Damage as damage:
        notify(f"{damage}; that damaged checkpoint is set aside as {set_aside(store, progress.step, keeper, peers)}")
        return False
    stored, given = pooled.manifest.trainer.get("record"), peers.gather_json(progress.trainer.get("record"))[0]
    if stored and given and stored != given:
        raise PlaitError(
            f"{pooled.name} is another run's, and is left untouched; give each run its own --checkpoint-dir"
        )
    finish_commit(folder, pooled, keeper, peers)
    return True


def clear_unfinished(store: Store, up_to: int, keeper: bool, peers: Group) -> None:
    """Remove what crashes left of this step and earlier ones."""
    unfinished: dict[Folder, int] = {}

    def survey() -> list[int]:
        if not keeper:
            return []
        catalog = Catalog(store)
        for claim in (name for name in catalog.names if name.startswith(CLAIM)):
            store.remove_folder(claim)
        unfinished.update({folder: step for step, folder in _removable(catalog, up_to) if folder.is_unfinished})
        return list(unfinished.values())

    def committed() -> list[int]:
        folders = _removable(Catalog(store), up_to) if keeper and doubtful else []
        return [step for step, folder in folders if step in doubtful and _is_committed(folder)]

    doubtful = {step for steps in together(peers, survey) for step in steps}
    elsewhere = {step for steps in together(peers, committed) for step in steps}
    together(peers, lambda: _each(Folder.clear, unfinished, but=elsewhere))


def rotate(store: Store, newest: int, limit: int, keeper: bool, peers: Group) -> None:
    """Keep `limit` checkpoints, counting back from the one just committed. One with a damaged manifest stays."""
    mine: dict[Folder, int] = {}

    def survey() -> list[int]:
        folders = _removable(Catalog(store), newest) if keeper else []
        mine.update({folder: step for step, folder in folders if _is_committed(folder)})
        return list(mine.values())

    kept = sorted({step for steps in together(peers, survey) for step in steps})[-limit:]
    together(peers, lambda: _each(Folder.retire, mine, but=kept))


def _each(act: Callable[[Folder], None], steps: dict[Folder, int], but: Collection[int]) -> None:
    for folder, step in steps.items():
        if step not in but:
            act(folder)


def _removable(catalog: Catalog, up_to: int) -> list[tuple[int, Folder]]:
    """A link leads to files that the user keeps elsewhere."""
    return [(step, it) for step, it in catalog.folders if step <= up_to and not catalog.store.is_link(it.name)]


def _is_committed(folder: Folder) -> bool:
    try:
        return folder.problem is None
    except (PlaitError, PermissionError):  # A newer Plait's, or an archived one, is not ours to remove.
        return False
