"""What a running job adds to its run's history: its place in the lineage, how far it came, and how its steps went."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from plait.checkpoint.coordination import all_or_fail, elect_leader
from plait.checkpoint.history import locations
from plait.checkpoint.history.destination import Destination
from plait.checkpoint.history.health import Health
from plait.checkpoint.history.lineage import FolderIdentity, Lineage, Named, state_digest
from plait.checkpoint.history.record import History, read_record
from plait.checkpoint.history.search import CheckpointSearch, using
from plait.checkpoint.trainer_state import TrainerState
from plait.config.checkpoint import SaveSettings
from plait.errors import Notify, PlaitError
from plait.parallel.group import Group
from plait.storage.store import LocalStore


class JobHistory:
    def __init__(self, settings: SaveSettings, run_folder: Path, peers: Group, notify: Notify) -> None:
        """A collective."""
        self._settings, self._peers, self._notify = settings, peers, notify
        with using(folder := LocalStore(run_folder)):
            all_or_fail(peers, lambda: folder.make_folder(""))
            self._keeps_record = elect_leader(folder, peers)
            self.history = History(settings, run_folder, peers)
        self.destination = Destination(settings, run_folder)
        self.health = Health()
        self._area = ""
        self._is_written = False

    @property
    def settings(self) -> SaveSettings:
        """With the paths that hold now."""
        return self._settings.model_copy(update={"checkpoint_dir": self.destination.checkpoint_dir})

    def start(
        self,
        job: str,
        survey: CheckpointSearch,
        resumed: TrainerState | None,
        area: str,
        magnitude: Callable[[], float],
    ) -> None:
        """A collective. A job that changes nothing else is recorded only once it has a step to save."""
        history, rollback, step = self.history, survey.rollback, resumed.step if resumed else 0
        before = Lineage.of(resumed.trainer) if resumed else None
        kept = {it for it in (*history.lineage.kept, *(before.kept if before else ())) if it <= step}
        if rollback and rollback.is_asked_for and survey.superseded():
            kept.add(step)
        source = history.lineage.source
        if resumed and self._settings.resume_from and not (history.reached or survey.newest_step):
            source = survey.request or Named(name="", step=step, digest=state_digest(resumed.trainer))
        if resumed:
            self.health = Health.of(resumed.trainer, step)
        if resumed and not before:
            self.health = self.health.model_copy(update={"first_magnitude": magnitude()})
        # The later steps may only be out of reach. A record that disowned them would have them set aside.
        falls_short = step < (history.reached or 0) and (history.is_recorded or not resumed)
        history.begin_job(job, resumed, source=source, resume_from=survey.request, kept=tuple(sorted(kept)))
        self._area = area
        all_or_fail(
            self._peers, lambda: self._write() if rollback or (self._is_outdated() and not falls_short) else None
        )
        with using(store := survey.present.store):
            all_or_fail(
                self._peers, lambda: None if self._peers.index else locations.check_claim(store, history.lineage)
            )

    def refuse_if_moved(self) -> None:
        """A collective. Until a job has started it goes by the path, and would take a moved run for a new one."""
        folder = self.destination.folder
        if any(self._peers.gather_json(folder.is_gone or folder.path != self.history.folder)):
            raise PlaitError(
                f"{self.history.folder} was moved while the job was starting; run the command again with its new path"
            )

    def expect_save(self, step: int) -> bool:
        """Call before any rank can save `step`, so that no state of the run is ever ahead of its folder's record.

        Returns whether the folder was gone, and has been made again.
        """
        if was_gone := self.destination.folder.is_gone:
            self._make_folder_again()
        with self._writing():
            self.history.advance(step)
        if not self._is_written:
            self._write()
        return was_gone

    def observe(self, progress: TrainerState) -> None:
        self.health = self.health.after(progress.trainer, progress.step)

    def stamp(self, progress: TrainerState) -> TrainerState:
        return self.health.stamp(self.history.stamp(progress))

    def follow_folder(self) -> bool:
        """Whether the run's folder has moved since the last call."""
        old, new = self.history.folder, self.destination.folder.path
        if new == old:
            return False
        self.history.follow(self.settings, new)
        self._is_written = False
        self._notify(f"the run's folder was moved from {old} to {new}, and the job follows it")
        return True

    def way_back(self) -> str:
        """Advice for a run that has diverged. Not a collective."""
        try:
            before = CheckpointSearch(self.settings, self.history, Group(), lambda _: None).before(
                self.health.sound_step
            )
        except PlaitError as error:
            return f"No checkpoint from before the divergence can be named: {error}"
        if before is None:
            return "The run has no checkpoint from before the divergence."
        path, _ = before
        return f"The last checkpoint from before the divergence is {path}; to go back to it, add --resume-from {path}"

    def close(self) -> None:
        self.history.close()
        self.destination.close()

    def _is_outdated(self) -> bool:
        record, folder = read_record(self.history.folder), FolderIdentity.of(self.history.folder)
        now = self.history.lineage.run, folder, self._area
        return record is None or (record.lineage.run, record.lineage.folder, record.area) != now

    def _write(self) -> None:
        if self._keeps_record:
            with self._writing():
                self.history.write(self.destination.folder.steady_path, self._area)
        self._is_written = True

    def _make_folder_again(self) -> None:
        folder = self.destination.folder
        if (record := read_record(folder.path)) and record.lineage.run != self.history.lineage.run:
            raise PlaitError(f"this job's folder is gone, and {folder.path} now holds another run, so the job stops")
        with self._writing():
            folder.make_again()
        self._is_written = False
        self._notify(
            f"warning: {folder.path} was deleted or moved to another disk. The job makes it again and saves there, "
            "without its earlier checkpoints and metrics"
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise PlaitError(
                f"cannot write to {self.history.folder}: {error.strerror}; see to that folder's space and "
                "permissions, then run the same command again"
            ) from None
