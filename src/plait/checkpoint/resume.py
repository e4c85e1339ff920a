"""Finding the newest whole checkpoint, and loading this rank's share of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from plait.checkpoint import upkeep
from plait.checkpoint.catalog import Catalog, Folder
from plait.checkpoint.faults import Damage, StoreError
from plait.checkpoint.load import load_state
from plait.checkpoint.locations import earlier_locations, note_location
from plait.checkpoint.manifest import MANIFEST
from plait.checkpoint.owned import Owned
from plait.checkpoint.peek import none_whole
from plait.checkpoint.pool import Pooled, pool
from plait.checkpoint.progress import Progress
from plait.checkpoint.settings import SaveSettings
from plait.checkpoint.store import Store, open_store
from plait.checkpoint.team import elect_keeper, together
from plait.errors import Notify, PlaitError
from plait.layout.shard_plan import ShardPlan
from plait.parallel.group import Group

_PROBE = ".plait-probe"


def restore(
    settings: SaveSettings, run_folder: Path, plan: ShardPlan, owned: Owned, peers: Group, notify: Notify
) -> Progress | None:
    """Fill `owned` from the run's newest whole checkpoint, or else from `resume_from`. A collective."""

    def load(pooled: Pooled) -> Progress:
        return load_state(pooled, plan, owned, peers, notify)

    store = open_store(settings.location(run_folder), settings.save_timeout)
    with _using(store):
        keeper = elect_keeper(store, peers)
        together(peers, lambda: _check_location(store) if keeper else None)
        together(peers, lambda: note_location(settings, run_folder) if peers.index == 0 else None)
        locations = _newest_first(settings, run_folder, peers, notify)
    for earlier in locations:
        with _using(source := open_store(earlier, settings.save_timeout) if earlier else store):
            progress = _load_newest(source, load, peers, notify, None if earlier else keeper)
        if progress:
            if earlier:
                notify(f"the run's newest checkpoint is in {earlier}, where it saved before")
            if settings.resume_from:
                notify("--resume-from is not used, because this run has a checkpoint of its own")
            return progress
    if not settings.resume_from:
        return None
    with _using(source := open_store(settings.resume_from, settings.save_timeout)):
        pooled = _as_checkpoint(source, peers)
        if progress := load(pooled) if pooled else _load_newest(source, load, peers, notify, keeper=None):
            return progress
    raise PlaitError(
        f"--resume-from {source.location} holds no Plait checkpoint; to start from a model's weights, use --model"
    )


def newest_step(settings: SaveSettings, run_folder: Path, peers: Group) -> int | None:
    """The run's newest checkpoint whose files are all there. Their contents are not read. A collective."""
    store = open_store(settings.location(run_folder), settings.save_timeout)
    with _using(store):
        for step in _steps(store, peers):
            with suppress(Damage):
                if pool(upkeep.find(store, step, peers), peers):
                    return step
    return None


@contextmanager
def _using(store: Store) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        remedy = (
            "Check the URL, the credentials and the server" if store.is_remote else "Check its space and permissions"
        )
        raise StoreError(f"cannot use {store.location} for checkpoints ({error}). {remedy}.") from None


def _check_location(store: Store) -> None:
    """Find out now, not at the first save."""
    Catalog(store).refuse_foreign()
    store.make_folder("")
    store.put(_PROBE, b"")
    store.remove(_PROBE)


def _newest_first(settings: SaveSettings, run_folder: Path, peers: Group, notify: Notify) -> list[str | None]:
    """Where the run has saved, with None for its present location, to which it may have come back from another."""
    if not (earlier := _earlier(settings, run_folder, peers)):
        return [None]
    own_step = _last_step(settings.location(run_folder), settings.save_timeout, peers)
    steps: dict[str | None, int] = {}
    for location in earlier:
        try:
            steps[location] = _last_step(location, settings.save_timeout, peers)
        except PlaitError as error:
            problem = f"cannot look for checkpoints in {location}, where this run saved before ({error})"
            if own_step < 0:
                raise StoreError(f"{problem}. Mend that, or use another --output-dir to start again.") from None
            notify(problem)
    # With no checkpoint it still comes first, since those that were set aside there stop the run.
    steps = {None: own_step if own_step >= 0 else max(steps.values()), **steps}
    return sorted(steps, key=lambda location: -steps[location])


def _last_step(location: str, timeout: float, peers: Group) -> int:
    """Of the checkpoints there, whole or damaged; -1 if there are none."""

    def look() -> int:
        folders = sorted(Catalog(open_store(location, timeout)).folders, key=lambda found: -found[0])
        return next((step for step, folder in folders if not folder.is_unfinished), -1)

    return int(max(together(peers, look)))


def _earlier(settings: SaveSettings, run_folder: Path, peers: Group) -> list[str]:
    """The first rank's list. A machine whose own is as long keeps that, since its paths may differ."""
    lists = together(peers, lambda: earlier_locations(settings, run_folder))
    return list(lists[peers.index] if len(lists[peers.index]) == len(lists[0]) else lists[0])


def _steps(store: Store, peers: Group) -> list[int]:
    return sorted({step for steps in together(peers, lambda: Catalog(store).steps) for step in steps}, reverse=True)


def _as_checkpoint(store: Store, peers: Group) -> Pooled | None:
    """The location itself, if it is a checkpoint and not a folder of them."""
    folder = Folder(store, "")
    return pool(folder, peers) if any(together(peers, lambda: MANIFEST in folder.sizes)) else None


def _load_newest(
    store: Store, load: Callable[[Pooled], Progress], peers: Group, notify: Notify, keeper: bool | None
) -> Progress | None:
    """With no `keeper` elected, nothing in the store is changed."""
    damaged: dict[int, str] = {}
    for step in _steps(store, peers):
        folder = upkeep.find(store, step, peers)
        try:
            if (pooled := pool(folder, peers)) is None:
                continue
            if pooled.manifest.step != step:
                raise Damage(f"{pooled.name}/{MANIFEST} is that of step {pooled.manifest.step}")
            progress = load(pooled)
        except Damage as damage:
            damaged[step] = str(damage)
            continue
        # Only now: had none been whole, the cause might be an absent machine, and all should stay as it is.
        for bad_step, problem in damaged.items():
            moved = (
                "" if keeper is None else f", and is set aside as {upkeep.set_aside(store, bad_step, keeper, peers)}"
            )
            notify(f"{problem}: the checkpoint of step {bad_step} is damaged{moved}; falling back to step {step}")
        upkeep.finish_commit(folder, pooled, bool(keeper), peers)
        return progress
    earlier = sorted({path for paths in together(peers, lambda: Catalog(store).set_aside) for path in paths})
    if problems := [*damaged.values(), *(f"{path} was found damaged earlier" for path in earlier)]:
        raise none_whole(store.location, problems)
    return None
