"""Searching every checkpoint dir that a run has used: which checkpoints are its own, and which it resumes from.

Nothing here changes a store. Every rank comes to the same answer, since each judges the same gathered facts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path, PurePath
from typing import NamedTuple

from plait.checkpoint.catalog import ABANDONED, final_name
from plait.checkpoint.coordination import all_or_fail
from plait.checkpoint.history.health import last_before
from plait.checkpoint.history.inventory import CheckpointDir, CheckpointInfo, checkpoint_at, checkpoints_in
from plait.checkpoint.history.lineage import CheckpointRef, canonical
from plait.checkpoint.history.locations import conflicting_run, earlier_locations, has_used
from plait.checkpoint.history.record import History, locate, read_record
from plait.config.checkpoint import SaveSettings
from plait.errors import Notify, PlaitError, StoreError
from plait.parallel.group import Group
from plait.storage.opening import open_store
from plait.storage.store import Store

ROLLED_BACK_BEFORE = (
    "the run was rolled back to --resume-from before, and goes on from where it has come since; to go back again, "
    "name a copy of that checkpoint under another name"
)


class Ownership(Enum):
    OWN = auto()
    INHERITED = auto()  # Another run's, from which this one descends. It is read, and never removed.
    ABANDONED = auto()  # This run's, but the run has since resumed from an earlier step.
    FOREIGN = auto()


class Rollback(NamedTuple):
    location: str
    to: CheckpointInfo
    is_asked_for: bool  # By --resume-from. If not, it is because the newest checkpoint has diverged.


class CheckpointSearch:
    """`present` is the dir in which the run saves now, and `places` has that and all earlier ones."""

    def __init__(self, settings: SaveSettings, history: History, peers: Group, notify: Notify | None = None) -> None:
        """A collective."""
        self.settings, self.history, self.peers, self._notify = settings, history, peers, notify
        named = canonical(settings.resume_from) if settings.resume_from else ""
        self._named_location: str = peers.gather_json(named)[0]
        store = self.open(settings.location(history.folder))
        with explaining_failures(store):
            self.present = CheckpointDir(
                store, history.lineage.location, checkpoints_in(store, self.history, self.peers)
            )
        self.names_present = self._names(self.present)
        self.is_adopted = self._adopt()  # Whether an empty folder has taken up the run whose checkpoints are there.
        self.places = [self.present, *self._earlier_places()]
        self.request: CheckpointRef | None = None  # If --resume-from names one checkpoint.
        self.names_own = False  # Whether that is one to which the run can be rolled back.
        self.rollback = self._asked_rollback() or self._rollback_from_divergence()

    def open(self, location: str) -> Store:
        return open_store(location, self.settings.save_timeout)

    def ownership(self, place: CheckpointDir, found: CheckpointInfo) -> Ownership:
        history, other, step = self.history, found.lineage, found.step
        mine = history.lineage.model_copy(update={"location": place.name})
        if found.health is None:  # Loading it will say what is wrong.
            return Ownership.OWN
        if mine.owns(other, found.written_for, step, history.horizon):
            has_left = other and other.run == mine.run and mine.has_left(other, step, history.horizon)
            return Ownership.ABANDONED if has_left else Ownership.OWN
        if other:
            return Ownership.INHERITED if mine.includes(other, step, history.horizon) else Ownership.FOREIGN
        is_unnamed = found.written_for is None or (self.is_adopted and place is self.present)
        is_unnamed &= not history.is_recorded or history.includes({}, step)
        return Ownership.INHERITED if is_unnamed or found.is_logged or self._is_source(found) else Ownership.FOREIGN

    def usable(self, place: CheckpointDir) -> list[int]:
        """The steps there that the run may resume from, newest first."""
        kinds = Ownership.OWN, Ownership.INHERITED
        return sorted((step for step, it in place.found.items() if self.ownership(place, it) in kinds), reverse=True)

    def newest_first(self) -> list[CheckpointDir]:
        """The dirs, in the order in which to try their checkpoints."""
        steps = [max(self.usable(place), default=-1) for place in self.places]
        if steps[0] < 0:  # An empty present dir still comes first, so that damaged checkpoints there stop the run.
            steps[0] = max(steps)
        return [self.places[at] for at in sorted(range(len(steps)), key=lambda at: -steps[at])]

    @property
    def newest_step(self) -> int:
        return max((step for place in self.places for step in self.usable(place)), default=0)

    @property
    def names_newer(self) -> bool:
        """Whether --resume-from names a checkpoint of this run, kept elsewhere, that is newer than all in its dirs."""
        return self.names_own and self.request is not None and self.request.step > self.newest_step

    def before(self, step: int) -> tuple[str, CheckpointInfo] | None:
        """The path and the summary of the last healthy checkpoint from before `step`."""
        known = {it: (place, place.found[it]) for place in reversed(self.places) for it in self.usable(place)}
        if (health := last_before(step, (it.health for _, it in known.values() if it.health))) is None:
            return None
        place, found = known[health.step]
        return place.store.describe(final_name(found.step)), found

    def refuse_sharing(self) -> None:
        """A collective. Stop a run that would save among another run's checkpoints."""
        place = self.present
        with explaining_failures(place.store):
            folder = all_or_fail(self.peers, self._conflicting_run, only=self.peers.index == 0)[0]
        newest = place.newest
        ownership = self.ownership(place, newest) if newest else None
        in_the_way = (
            ownership == Ownership.INHERITED and self.rollback and newest and newest.step > self.rollback.to.step
        )
        if not (folder or ownership == Ownership.FOREIGN or (in_the_way and newest and newest.lineage)):
            return
        if newest:
            folder = folder or (newest.lineage.folder.path if newest.lineage else newest.written_for)
        found = f"holds step {newest.step} of" if newest else "is the --checkpoint-dir of"
        problem = f"{place.store.location} {found} another run ({folder}), and is left untouched."
        if self.newest_step and not self.is_adopted:
            copy = "is a copy, and " if self.history.is_copy else ""
            remedy = f"{self.history.folder} {copy}goes on from its step {self.newest_step} once it has a"
            raise PlaitError(f"{problem} {remedy} --checkpoint-dir of its own.")
        raise PlaitError(
            f"{problem} Give this run a --checkpoint-dir of its own, and also --resume-from {place.store.location} "
            "if it is to go on from that run's newest step."
        )

    def refuse_starting_over(self) -> None:
        """For when nothing can be resumed. A copied run whose checkpoints the original has removed must not restart."""
        for place in (place for place in self.places if place.found and self.history.reached):
            raise PlaitError(
                f"{self.history.folder} came as far as step {self.history.reached}, but {place.store.location} now has "
                f"only the checkpoints of another run, up to step {max(place.found)}. To go on from those, add "
                f"--resume-from {place.store.location}; to start again from step 0, choose another --output-dir"
            )

    def superseded(self) -> list[tuple[CheckpointDir, int]]:
        """The checkpoints that the rollback sets aside, newest first."""
        assert self.rollback is not None
        to = self.rollback.to

        def leads_there(found: CheckpointInfo) -> bool:
            if found.step >= to.step:
                return (found.step, found.digest) == (to.step, to.digest)
            return not (to.lineage and found.lineage) or to.lineage.includes(found.lineage, found.step, to.step)

        later = [
            (place, step)
            for place in self.places
            for step, found in place.found.items()
            if self._may_move(place, found) and not leads_there(found)
        ]
        return sorted(later, key=lambda it: -it[1])

    def notices(self, place: CheckpointDir, step: int) -> Iterator[str]:
        """What the user should know of resuming from this checkpoint."""
        history, found, path = self.history, place.found[step], place.store.describe(final_name(step))
        other = found.lineage
        is_same_run = other.run == history.lineage.run if other else not history.is_recorded
        is_ancestor = other and history.lineage.includes(other, step, history.horizon)
        if self.is_adopted:
            fate = (
                ""
                if self.ownership(place, found) == Ownership.OWN
                else ". Another folder saved those, so retention leaves them"
            )
            where = place.store.location
            yield f"{history.folder} is empty, so it takes up the run whose checkpoints are in {where}{fate}"
        elif history.reached and step > history.reached and is_same_run:
            yield (
                f"warning: {history.folder} records this run only up to step {history.reached}, as if restored from a "
                f"backup, but the run went on to {path}, which is resumed. To go back, name an earlier checkpoint in "
                "--resume-from"
            )
        elif other and history.lineage.jobs and not (is_same_run or is_ancestor):
            yield f"warning: {path} is not in this folder's history, but from the run in {other.folder.path}"
        if self.names_own:
            yield ROLLED_BACK_BEFORE
        elif self.settings.resume_from and self._named_location != place.name:
            yield "--resume-from is not used, because this run has a checkpoint of its own"

    def _may_move(self, place: CheckpointDir, found: CheckpointInfo) -> bool:
        """A checkpoint without a lineage may well be the run's own, so it too makes way for the run's saves."""
        ownership = self.ownership(place, found)
        return ownership == Ownership.OWN or (
            ownership == Ownership.INHERITED and not found.lineage and place is self.present
        )

    def _conflicting_run(self) -> str | None:
        place, lineage = self.present, self.history.lineage
        if lineage.saves_in_its_folder:
            return None
        if folder := conflicting_run(place.store, lineage, bool(place.found)):
            return str(folder)
        # A run that saves within its own folder writes no owner file, so its record is looked for instead.
        for folder in () if place.store.is_remote else (Path(place.name), *Path(place.name).parents):
            other = record.lineage if (record := read_record(folder)) else lineage
            if other.run != lineage.run and place.name in (str(folder), other.location):
                return str(folder)
        newest = place.newest
        if newest and not newest.lineage and newest.written_for not in (None, lineage.folder.path):
            return newest.written_for if has_used(Path(newest.written_for or ""), place.name) else None
        return None

    def _is_source(self, found: CheckpointInfo) -> bool:
        """Whether the run began from this checkpoint, which has no lineage."""
        source = self.history.lineage.source
        return source is not None and (source.step, source.digest) == (found.step, found.digest)

    def _adopt(self) -> bool:
        """Let an empty folder take over a run whose own folder is gone, as after the loss of a machine.

        It becomes that run if it has the same path, or if --resume-from names the checkpoints. Otherwise only the same
        command ties the two, which `plait train` checks. It then goes on as a descendant, and removes nothing.
        """
        history, readable = self.history, [it for it in self.present.found.values() if it.health]
        if (history.is_recorded and history.reached) or history.lineage.saves_in_its_folder or not readable:
            return False
        newest, is_empty = max(readable, key=lambda found: found.step), not history.reached
        other, path = newest.lineage, newest.lineage.folder.path if newest.lineage else newest.written_for
        is_same_run = path == history.lineage.folder.path or self.names_present
        if not is_same_run and not (is_empty and newest.written_for):
            return False
        in_sight = locate(other.folder, other.run) if other else not is_same_run and Path(path or "").exists()
        if any(self.peers.gather_json(bool(in_sight))):
            return False
        if other:
            history.adopt(other, newest.step, other.run if is_same_run else history.lineage.run)
        return is_empty

    def _names(self, place: CheckpointDir) -> bool:
        """Whether --resume-from is this place or something in it."""
        return f"{self._named_location}/".startswith(f"{place.name}/")

    def _earlier_places(self) -> Iterator[CheckpointDir]:
        peers, folder = self.peers, self.history.folder
        lists = all_or_fail(peers, lambda: [(it, canonical(it)) for it in earlier_locations(self.settings, folder)])
        # The first rank's list decides. A machine whose own list is as long uses that, since its paths may differ.
        mine = lists[peers.index] if len(lists[peers.index]) == len(lists[0]) else lists[0]
        for (location, _), (_, name) in zip(mine, lists[0], strict=True):
            if name == self.present.name:
                continue
            try:
                yield CheckpointDir(store := self.open(location), name, checkpoints_in(store, self.history, self.peers))
            except PlaitError as error:
                problem = f"cannot look for checkpoints in {location}, where this run saved before ({error})"
                if not self.present.found:
                    raise StoreError(f"{problem}. Fix that, or use another --output-dir to start again.") from None
                if self._notify:
                    self._notify(problem)

    def _asked_rollback(self) -> Rollback | None:
        """--resume-from with a checkpoint of the run itself rolls it back, unless the last job had the same flag."""
        location, mine = self.settings.resume_from, self.history.lineage
        if not location:
            return None
        name, last, newest = PurePath(location).name, mine.resume_from, self._newest()
        had_the_flag = newest is not None and newest.resume_from == location
        within = [place for place in self.places if self._names(place) and self._named_location != place.name]
        named = checkpoint_at(lambda: self.open(location), self.history, self.peers)
        if named is None:
            self.request = last if last and last.name == name else None
            is_mistake = within and name.startswith(("checkpoint-", ABANDONED)) and not had_the_flag
            if is_mistake and newest and not self.request:
                steps = ", ".join(map(str, reversed(self.usable(within[0])))) or "none"
                raise PlaitError(
                    f"--resume-from {location} is not a whole checkpoint, so the run cannot go back to it. "
                    f"The steps saved in {within[0].store.location} are: {steps}"
                )
            return None
        self.request, other = CheckpointRef(name=name, step=named.step, digest=named.digest), named.lineage
        is_ancestor = other and self.request != mine.source and mine.includes(other, named.step, self.history.horizon)
        self.names_own = bool(
            (other.run == mine.run if other else named.written_for == mine.folder.path)
            or is_ancestor
            or any(self.ownership(place, named) != Ownership.FOREIGN for place in within)
        )
        is_done = self.request == last or (had_the_flag and newest and not newest.lineage)
        return Rollback(location, named, is_asked_for=True) if self.names_own and not is_done else None

    def _newest(self) -> CheckpointInfo | None:
        step = self.newest_step
        return next((place.found[step] for place in self.places if step in self.usable(place)), None)

    def _rollback_from_divergence(self) -> Rollback | None:
        """Only when there is no doubt: the steps fail, and the weights have blown up or --resume-from agrees."""
        health = newest.health if (newest := self._newest()) else None
        if not health or not health.is_failing or not (before := self.before(health.sound_step)):
            return None
        location, found = before
        is_named = self.request is not None and (self.request.step, self.request.digest) == (found.step, found.digest)
        if is_named and health.step - health.finite_step > 1:  # The error advised the flag that the job already had.
            return Rollback(location, found, False)
        return Rollback(location, found, False) if found.health and health.has_blown_up_since(found.health) else None


@contextmanager
def explaining_failures(store: Store) -> Iterator[None]:
    """Add the store's name and a remedy to a StoreError."""
    try:
        yield
    except StoreError as error:
        what = "the URL, the credentials and the server" if store.is_remote else "its space and permissions"
        raise StoreError(f"cannot use {store.location} for checkpoints ({error}). Check {what}.") from None
