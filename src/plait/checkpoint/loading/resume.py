"""Loading the checkpoint that a run goes on from, and clearing the way for the run's next saves."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from plait.checkpoint import retention
from plait.checkpoint.catalog import ABANDONED, Catalog, Folder
from plait.checkpoint.coordination import all_or_fail, elect_leader
from plait.checkpoint.format.manifest import MANIFEST
from plait.checkpoint.global_view import Pooled, pool
from plait.checkpoint.history.inventory import Place
from plait.checkpoint.history.locations import claim, note_location
from plait.checkpoint.history.record import History
from plait.checkpoint.history.search import CheckpointSearch, Kin, Rollback, using
from plait.checkpoint.loading.load import load_state
from plait.checkpoint.loading.preview import none_whole
from plait.checkpoint.trainer_state import TrainerState
from plait.config.checkpoint import SaveSettings
from plait.errors import Damage, Notify, PlaitError
from plait.layout.shard_plan import ShardPlan
from plait.parallel.group import Group
from plait.state.owned import Owned
from plait.storage.opening import open_store
from plait.storage.store import Store

_PROBE = ".plait-probe"

Load = Callable[[Pooled], TrainerState]


def open_run(settings: SaveSettings, history: History, peers: Group, notify: Notify) -> CheckpointSearch:
    """Take the run's checkpoint location, or refuse it now rather than at the first save. A collective."""
    survey = CheckpointSearch(settings, history, peers, notify)
    survey.refuse_sharing()
    store = survey.present.store
    with using(store):
        is_leader = elect_leader(store, peers)
        all_or_fail(peers, lambda: _try_writing(store) if is_leader else None)
        if (newest := survey.present.newest) is None or newest.health:  # Or there is no telling whose it is.
            all_or_fail(peers, lambda: None if peers.index else claim(store, history.lineage))
        all_or_fail(peers, lambda: None if peers.index else note_location(settings, history.folder))
        changed = retention.end_replacement(store, is_leader, peers)
    for place in survey.places:
        for step in [step for step, found in place.found.items() if survey.kin(place, found) == Kin.ABANDONED]:
            path = _abandon(place, step, peers)
            notify(f"the run has since gone on from before its step {step}, so that is set aside as {path}")
            del place.found[step]
    return CheckpointSearch(settings, history, peers, lambda _: None) if changed else survey


def restore(
    settings: SaveSettings,
    run_folder: Path,
    plan: ShardPlan,
    owned: Owned,
    peers: Group,
    notify: Notify,
    survey: CheckpointSearch | None = None,
) -> TrainerState | None:
    """Fill `owned` from the checkpoint to roll back to, or the run's newest, or else `resume_from`. A collective."""

    def load(pooled: Pooled) -> TrainerState:
        return load_state(pooled, plan, owned, peers, notify)

    survey = survey or open_run(settings, History(settings, run_folder, peers), peers, notify)
    if survey.rollback:
        try:
            return _roll_back(survey, survey.rollback, load, peers, notify)
        except Damage:
            if survey.rollback.is_asked_for:
                raise
            survey.rollback = None
    if not survey.names_newer and (progress := _load_own(survey, load, peers, notify)):
        return progress
    if not settings.resume_from:
        survey.refuse_starting_over()
        return None
    with using(source := survey.open(settings.resume_from)):
        pooled = _as_checkpoint(source, peers)
        if progress := load(pooled) if pooled else _load_newest(source, _steps(source, peers), load, peers, notify):
            return progress
    raise PlaitError(
        f"--resume-from {source.location} holds no Plait checkpoint; to start from a model's weights, use --model"
    )


def newest_step(
    settings: SaveSettings, run_folder: Path, peers: Group, among: Iterable[int] | None = None
) -> int | None:
    """The newest checkpoint whose files are all there. Their contents are not read. A collective."""
    store = open_store(settings.location(run_folder), settings.save_timeout)
    with using(store):
        for step in _steps(store, peers) if among is None else among:
            with suppress(Damage):
                if pool(retention.find(store, step, peers), peers):
                    return step
    return None


def _try_writing(store: Store) -> None:
    store.make_folder("")
    store.put(_PROBE, b"")
    store.remove(_PROBE)


def _abandon(place: Place, step: int, peers: Group) -> str:
    with using(place.store):
        return retention.set_aside(place.store, step, elect_leader(place.store, peers), peers, ABANDONED)


def _roll_back(survey: CheckpointSearch, rollback: Rollback, load: Load, peers: Group, notify: Notify) -> TrainerState:
    """Nothing is moved until the state is loaded, and so known to be whole. After a crash it is simply done again."""
    with using(source := survey.open(rollback.location)):
        if (pooled := _as_checkpoint(source, peers)) is None:
            raise Damage(f"{rollback.location} holds no whole checkpoint")
        progress = load(pooled)
    paths = [_abandon(place, step, peers) for place, step in survey.superseded()]
    cause = "" if rollback.is_asked_for else f"the run had diverged by step {survey.newest_step}, so it is "
    fate = f"; what came later is set aside as {', '.join(reversed(paths))}" if paths else ""
    notify(f"{cause}rolled back to {rollback.location}{fate}")
    return progress


def _load_own(survey: CheckpointSearch, load: Load, peers: Group, notify: Notify) -> TrainerState | None:
    for place in survey.newest_first():
        with using(place.store):
            is_leader = elect_leader(place.store, peers) if place is survey.present else None
            progress = _load_newest(place.store, survey.usable(place), load, peers, notify, is_leader)
        if progress:
            if place is not survey.present:
                notify(f"the run's newest checkpoint is in {place.store.location}, where it saved before")
            for notice in survey.notices(place, progress.step):
                notify(notice)
            return progress
    return None


def _steps(store: Store, peers: Group) -> list[int]:
    return sorted({step for steps in all_or_fail(peers, lambda: Catalog(store).steps) for step in steps}, reverse=True)


def _as_checkpoint(store: Store, peers: Group) -> Pooled | None:
    """The location itself, if it is a checkpoint and not a folder of them."""
    folder = Folder(store, "")
    return pool(folder, peers) if any(all_or_fail(peers, lambda: MANIFEST in folder.sizes)) else None


def _load_newest(
    store: Store, steps: list[int], load: Load, peers: Group, notify: Notify, is_leader: bool | None = None
) -> TrainerState | None:
    """With no leader elected, nothing in the store is changed."""
    damaged: dict[int, str] = {}
    for step in steps:
        folder = retention.find(store, step, peers)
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
            moved = ""
            if is_leader is not None:
                moved = f", and is set aside as {retention.set_aside(store, bad_step, is_leader, peers)}"
            notify(f"{problem}: the checkpoint of step {bad_step} is damaged{moved}; falling back to step {step}")
        retention.finish_commit(folder, pooled, bool(is_leader), peers)
        return progress
    earlier = sorted({path for paths in all_or_fail(peers, lambda: Catalog(store).set_aside) for path in paths})
    if problems := [*damaged.values(), *(f"{path} was found damaged earlier" for path in earlier)]:
        raise none_whole(store.location, problems)
    return None
