"""Loading the checkpoint that a run goes on from, and clearing the way for the run's next saves."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from plait.checkpoint import commit
from plait.checkpoint.catalog import ABANDONED, Catalog, Folder
from plait.checkpoint.coordination import all_or_fail, elect_leader, joined_or_fail
from plait.checkpoint.format.manifest import MANIFEST
from plait.checkpoint.format.source_map import Trace
from plait.checkpoint.global_view import GlobalView, gather_view
from plait.checkpoint.history.inventory import CheckpointDir
from plait.checkpoint.history.locations import claim, note_location
from plait.checkpoint.history.record import History
from plait.checkpoint.history.search import CheckpointSearch, Ownership, Rollback, explaining_failures
from plait.checkpoint.loading.load import load_state
from plait.checkpoint.loading.preview import none_whole
from plait.checkpoint.trainer_state import TrainerState
from plait.config.checkpoint import SaveSettings
from plait.errors import Damage, Notify, PlaitError
from plait.layout.shard_plan import ShardPlan
from plait.parallel.group import Group
from plait.state.owned import Owned
from plait.storage.store import Store

_PROBE = ".plait-probe"

Load = Callable[[GlobalView], TrainerState]


def open_run(settings: SaveSettings, history: History, peers: Group, notify: Notify) -> CheckpointSearch:
    """Take the run's checkpoint dir. If it is unusable, fail now and not at the first save. A collective."""
    search = CheckpointSearch(settings, history, peers, notify)
    search.refuse_sharing()
    store = search.present.store
    with explaining_failures(store):
        is_leader = elect_leader(store, peers)
        all_or_fail(peers, lambda: _try_writing(store), only=is_leader)
        if (newest := search.present.newest) is None or newest.health:  # An unreadable manifest may be another run's.
            all_or_fail(peers, lambda: claim(store, history.lineage), only=peers.index == 0)
        all_or_fail(peers, lambda: note_location(settings, history.folder), only=peers.index == 0)
        changed = commit.end_replacement(store, is_leader, peers)
    for place in search.places:
        abandoned = [step for step, it in place.found.items() if search.ownership(place, it) == Ownership.ABANDONED]
        for step in abandoned:
            path = _abandon(place, step, peers)
            notify(f"the run has since gone on from before its step {step}, so that is set aside as {path}")
            del place.found[step]
    return CheckpointSearch(settings, history, peers) if changed else search


def restore(
    search: CheckpointSearch, plan: ShardPlan, owned: Owned, notify: Notify, trace: Trace | None = None
) -> TrainerState | None:
    """Fill `owned` from the rollback's checkpoint, or else the run's newest, or else --resume-from. A collective."""
    settings, peers = search.settings, search.peers
    load = partial(load_state, plan=plan, owned=owned, peers=peers, notify=notify, trace=trace)
    if search.rollback:
        try:
            return _roll_back(search, search.rollback, load, peers, notify)
        except Damage:
            if search.rollback.is_asked_for:
                raise
            search.rollback = None
    if not search.names_newer and (state := _load_own(search, load, peers, notify)):
        return state
    if not settings.resume_from:
        search.refuse_starting_over()
        return None
    with explaining_failures(source := search.open(settings.resume_from)):
        view = _as_checkpoint(source, peers)
        if state := load(view) if view else _load_newest(source, _steps(source, peers), load, peers, notify):
            return state
    raise PlaitError(
        f"--resume-from {source.location} holds no Plait checkpoint; to start from a model's weights, use --model"
    )


def newest_step(store: Store, steps: Iterable[int], peers: Group) -> int | None:
    """The newest of `steps` whose checkpoint has all its files. Their contents are not read. A collective."""
    with explaining_failures(store):
        for step in sorted(steps, reverse=True):
            with suppress(Damage):
                if gather_view(commit.find(store, step, peers), peers):
                    return step
    return None


def _try_writing(store: Store) -> None:
    store.make_folder("")
    store.put(_PROBE, b"")
    store.remove(_PROBE)


def _abandon(place: CheckpointDir, step: int, peers: Group) -> str:
    with explaining_failures(place.store):
        return commit.set_aside(place.store, step, elect_leader(place.store, peers), peers, ABANDONED)


def _roll_back(search: CheckpointSearch, rollback: Rollback, load: Load, peers: Group, notify: Notify) -> TrainerState:
    """Later checkpoints are set aside only once this one has loaded. After a crash, the next job does it again."""
    with explaining_failures(source := search.open(rollback.location)):
        if (view := _as_checkpoint(source, peers)) is None:
            raise Damage(f"{rollback.location} holds no whole checkpoint")
        state = load(view)
    paths = [_abandon(place, step, peers) for place, step in search.superseded()]
    cause = "" if rollback.is_asked_for else f"the run had diverged by step {search.newest_step}, so it is "
    fate = f"; what came later is set aside as {', '.join(reversed(paths))}" if paths else ""
    notify(f"{cause}rolled back to {rollback.location}{fate}")
    return state


def _load_own(search: CheckpointSearch, load: Load, peers: Group, notify: Notify) -> TrainerState | None:
    for place in search.newest_first():
        with explaining_failures(place.store):
            is_leader = elect_leader(place.store, peers) if place is search.present else None
            state = _load_newest(place.store, search.usable(place), load, peers, notify, is_leader)
        if state:
            if place is not search.present:
                notify(f"the run's newest checkpoint is in {place.store.location}, where it saved before")
            for notice in search.notices(place, state.step):
                notify(notice)
            return state
    return None


def _steps(store: Store, peers: Group) -> list[int]:
    return sorted(set(joined_or_fail(peers, lambda: Catalog(store).steps)), reverse=True)


def _as_checkpoint(store: Store, peers: Group) -> GlobalView | None:
    """The location itself, if it is a checkpoint and not a folder of them."""
    folder = Folder(store, "")
    return gather_view(folder, peers) if any(all_or_fail(peers, lambda: MANIFEST in folder.sizes)) else None


def _load_newest(
    store: Store, steps: list[int], load: Load, peers: Group, notify: Notify, is_leader: bool | None = None
) -> TrainerState | None:
    """Load the newest of `steps` that is whole. If `is_leader` is None, nothing in the store is changed."""
    damaged: dict[int, str] = {}
    for step in steps:
        folder = commit.find(store, step, peers)
        try:
            if (view := gather_view(folder, peers)) is None:
                continue
            if view.manifest.step != step:
                raise Damage(f"{view.name}/{MANIFEST} is that of step {view.manifest.step}")
            state = load(view)
        except Damage as damage:
            damaged[step] = str(damage)
            continue
        # Damaged ones are set aside only now. If none were whole, the cause might be an absent machine.
        for bad_step, problem in damaged.items():
            moved = ""
            if is_leader is not None:
                moved = f", and is set aside as {commit.set_aside(store, bad_step, is_leader, peers)}"
            notify(f"{problem}: the checkpoint of step {bad_step} is damaged{moved}; falling back to step {step}")
        commit.finish_commit(folder, view, bool(is_leader), peers)
        return state
    earlier = sorted(set(joined_or_fail(peers, lambda: Catalog(store).damaged)))
    if problems := [*damaged.values(), *(f"{path} was found damaged earlier" for path in earlier)]:
        raise none_whole(store.location, problems)
    return None
