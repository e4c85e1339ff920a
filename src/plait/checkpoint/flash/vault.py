"""All that a trainer sees of saving. It decides what is saved when, and into which slot; its saver does the work.

Some step is whole on every rank at every instant, with no collective of our own. A rank waits for its copy of step N
before the all-reduce that precedes the next update. So by the time any rank starts on a newer snapshot, every rank
has N, and the newer one goes to another slot.
"""

import os
import secrets
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from plait.checkpoint.checkpointer import Checkpointer
from plait.checkpoint.flash.area import Area, Origin, mark_run, read_run_id
from plait.checkpoint.flash.handles import Exporter
from plait.checkpoint.flash.link import SaverLink
from plait.checkpoint.flash.peers import Meeting, open_meeting
from plait.checkpoint.flash.publisher import Publisher
from plait.checkpoint.flash.recovery import Snapshot, newest_fragment, newest_snapshot
from plait.checkpoint.flash.rescue import record_failure
from plait.checkpoint.flash.room import Machines, host_bytes, saver_threads
from plait.checkpoint.flash.saver import Duty
from plait.checkpoint.flash.settings import FlashSettings
from plait.checkpoint.flash.slots import EMA_ROW, MOST_SLOTS, Label, Slots
from plait.checkpoint.progress import Progress
from plait.checkpoint.resume import newest_step
from plait.checkpoint.team import together
from plait.checkpoint.tensor_file import torch_name
from plait.errors import Notify, PlaitError
from plait.layout.shard_plan import ShardPlan
from plait.optim.buffers import FlatBuffers
from plait.parallel.mesh import Mesh

# With --flash-steps, a checkpoint that falls due waits for the one before only while that is younger than this.
SLOW_WRITE_SECONDS = 10.0


class Vault:
    """Call `resume`, `start`, then `before_update` and `after_step` in each step, and `finish`, on every rank."""

    def __init__(
        self,
        settings: FlashSettings,
        run_folder: Path,
        plan: ShardPlan,
        dtype: torch.dtype,
        mesh: Mesh,
        model_files: Mapping[str, Path],
        notify: Notify,
        on_saved: Callable[[int], None],
        identity: str,
    ) -> None:
        self._settings, self._folder, self._mesh, self._peers = settings, run_folder, mesh, mesh.control
        self._notify, self._on_saved, self._identity = notify, on_saved, identity
        self._area, self._exporter = Area.of(run_folder), Exporter()
        shard_map = plan.map(mesh.rank)
        self._slots = Slots(self._area.rank_folder(mesh.rank), shard_map, dtype)
        self._link: SaverLink | None = None
        self._publisher: Publisher | None = None
        self._store: torch.distributed.TCPStore | None = None
        self._rota: list[int] = []  # The slots, from the newest snapshot's to the oldest's.
        self._writing: int | None = None  # The slot of the last write, which may still be in flight.
        self._loaded: Snapshot | None = None  # If the state came from this rank's own slot.
        self._stored_ema: torch.Tensor | None = None  # From a checkpoint, until it has a slot.
        self._step = 0
        self._snapshot_step: int | None = None
        self._saved_step: int | None = None  # On disk, or on its way.
        try:
            self._machines = Machines(self._area, self._peers)
            self._job: str = self._peers.gather_json(secrets.token_hex(8))[0]
            self._machines.wait_for_old_savers(run_folder, settings.save_timeout, notify)
            # First, so that a fork has as little as possible to share.
            self._start_saver(model_files, host_bytes(shard_map, dtype, mesh.device))
            self.buffers = FlatBuffers(plan, mesh.rank, dtype, mesh.device, self._exporter.allocate)
            self._checkpointer = Checkpointer(settings, run_folder, self.buffers, self._peers, model_files, notify)
        except BaseException:
            self.abandon()
            raise

    def resume(self) -> Progress | None:
        """Fill the owned extents from the newest whole state, in RAM or on disk. None means a new run."""
        snapshot = newest_snapshot(self._area, self._peers)
        if snapshot and snapshot.origin.identity != self._identity:
            raise PlaitError(
                f"RAM holds step {snapshot.label.step} of another model for {self._folder}. Give that model, or use "
                f"another --output-dir, or discard it with `plait checkpoint free {self._folder}`."
            )
        if snapshot and snapshot.label.step >= (self._newest_on_disk() or 0):
            if snapshot.fits(self.buffers):
                self._loaded, self._rota = snapshot, [snapshot.load(self.buffers)]
                self._notify(f"loaded the snapshot of step {snapshot.label.step} from RAM")
                return snapshot.label.progress()
            self._notify(f"the snapshot of step {snapshot.label.step} has another layout, so it goes to disk first")
            snapshot.persist(self._settings, self._folder, self._peers, self._notify, self._checkpointer.model_files)
        ema = torch.empty_like(self.buffers.master, device="cpu") if self._settings.has_ema else None
        progress = self._checkpointer.resume(ema)
        if snapshot and progress and progress.step < snapshot.label.step:
            return self.resume()  # The newer checkpoint was damaged, and has been set aside.
        if not snapshot:
            self._mind_fragments(progress.step if progress else 0)
        if progress:
            self._stored_ema, self._saved_step = ema, self._newest_on_disk()
        return progress

    def start(self, step: int) -> None:
        """Call once the masters are loaded."""
        self._step = step
        # What a dead job left of later steps goes before any rank can make them anew.
        together(self._peers, self._drop_old_snapshots)
        meeting = self._open_meeting()
        if self._link:
            self._rota += [slot for slot in range(MOST_SLOTS) if slot not in self._rota]
            del self._rota[self._settings.slot_count :]
            self._brief_saver(self._link, meeting)
        self._publisher = Publisher(self._folder, self.buffers, self._exporter, self._mesh.timeout / 2, self._notify)

    def before_update(self) -> None:
        """Wait until the state may change."""
        if self._link:
            self._link.await_copy()
        if self._publisher:
            self._publisher.arrive(self._step)

    def after_step(self, progress: Progress) -> None:
        settings, self._step = self._settings, progress.step
        write = settings.saves_at(progress.step)
        if self._link:
            write = write and self._disk_is_free(self._link, progress.step)
            if write or settings.snapshots_at(progress.step):
                ema_weight = settings.ema_weight(progress.step, progress.trainer.get("record", {}))
                self._snapshot(self._link, progress, ema_weight, write)
        elif write:
            self._save_blocking(progress)

    def finish(self, progress: Progress) -> None:
        """Make this step durable, then end the saver and free the RAM."""
        try:
            if link := self._link:
                link.await_copy()
                link.await_write()
                if progress.step != self._saved_step:
                    self._write_last(link, progress)
                self._peers.gather_json(None)  # A saver that left now could reset a connection that another reads.
                link.goodbye()
                self._link = None
            elif progress.step != self._saved_step:
                self._save_blocking(progress)
            self._peers.gather_json(None)  # No saver is left that could still be reserving a slot.
            if self._machines.keeps_area:
                self._area.remove()
            self._peers.gather_json(None)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """Stop, and leave the snapshots: the saver puts the newest on disk and ends by itself. Not a collective."""
        if self._publisher:
            self._publisher.close()
        if self._link:
            self._link.leave()
        self._link = self._publisher = self._store = self._loaded = None
        self._exporter.close()
        self._area.leave()

    def _mind_fragments(self, resumed_step: int) -> None:
        step, absent = newest_fragment(self._area, self._peers)
        if absent and not resumed_step:
            raise PlaitError(
                f"RAM holds step {step} of {self._folder} but nothing of its ranks {absent}, and there is no "
                "checkpoint. Start the job on all of its machines; to start again from step 0, run "
                f"`plait checkpoint free {self._folder}` on each."
            )
        if step > resumed_step:
            self._notify(f"RAM holds step {step} of only some ranks, so that snapshot is discarded")

    def _drop_old_snapshots(self) -> None:
        record_failure(self._area, None)
        if self._loaded:
            self._slots.keep_only(self._rota[0])
        elif self._machines.keeps_area:
            self._area.empty()
            if self._link or read_run_id(self._folder) is not None:
                mark_run(self._folder, self._job)  # Machines that are not in this job may hold some too.

    def _start_saver(self, model_files: Mapping[str, Path], buffer_bytes: int) -> None:
        settings = self._settings
        wanted = settings.slot_count > 0
        needed = self._slots.nbytes(settings.slot_count, settings.has_ema)
        if self._mesh.rank == 0:
            needed += sum(path.stat().st_size for path in model_files.values())
        if wanted and (shortage := self._machines.shortage(needed, buffer_bytes)):
            remedy = "Enlarge it (Docker: --shm-size), or free what `plait checkpoint list` shows"
            if settings.keeps_snapshots:
                flag = "--flash-steps" if settings.flash_steps else "--ema-decay"
                raise PlaitError(f"no room for snapshots: {shortage}. {remedy}, or drop {flag}.")
            self._notify(f"no room to save in the background, so each save will block: {shortage}. {remedy}.")
            wanted = False
        together(self._peers, lambda: self._area.hold() if wanted or self._area.exists() else None)
        if wanted:
            assert self._area.lock is not None
            self._link = SaverLink(self._mesh, self._area.lock, settings.save_timeout, self._notify, self._on_saved)

    def _open_meeting(self) -> Meeting | None:
        mine = None
        if self._link and self._peers.size > 1 and self._peers.index == 0:
            # Containers may share a host name and its memory, and yet not its loopback.
            one_launcher = int(os.environ.get("LOCAL_WORLD_SIZE", self._peers.size)) == self._peers.size
            meeting, self._store = open_meeting(one_launcher and self._machines.count == 1, self._mesh.timeout)
            mine = meeting.model_dump()
        first = self._peers.gather_json(mine)[0]
        return Meeting.model_validate(first) if first else None

    def _brief_saver(self, link: SaverLink, meeting: Meeting | None) -> None:
        settings, rank = self._settings, self._mesh.rank
        origin = Origin(
            host=socket.gethostname(),
            folder=self._folder.resolve(),
            run_id=read_run_id(self._folder) if self._loaded else self._job,
            identity=self._identity,
            plan=self.buffers.plan,
            dtype=torch_name(self.buffers.parameters.dtype),
            settings=settings.for_any_process(),
        )
        together(self._peers, lambda: self._slots.set_up(origin, {} if rank else self._checkpointer.model_files))
        if settings.has_ema and not (self._loaded and self._loaded.label.has_ema):
            self._start_ema()
        duty = Duty(
            area=self._area.path,
            rank=rank,
            origin=origin,
            slots=self._rota,
            has_ema=settings.has_ema,
            has_frozen=self._loaded is not None,
            keep_after_rescue=settings.keeps_snapshots,
            meeting=meeting,
            threads=saver_threads(self._mesh.device, self._machines.local_ranks),
            copy_timeout=link.copy_timeout,
            write_timeout=settings.save_timeout,
        )
        problems = self._peers.gather_json(link.begin(duty, self._exporter, self.buffers, self._slots))
        link.await_meeting()
        if ranks := [rank for rank, problem in enumerate(problems) if problem]:
            self._notify(
                f"the savers of ranks {ranks} cannot map their buffers ({problems[ranks[0]]}), so those ranks make "
                "their own copies, on a side stream"
            )

    def _start_ema(self) -> None:
        """The average lives in the newest slot, from which each snapshot carries it on to the next."""
        slot, slots = self._rota[0], self._slots
        together(self._peers, lambda: len(slots.reserve(slot, has_ema=True)))
        row = slots.rows(slot, has_ema=True)[EMA_ROW]
        if self._loaded:
            self._notify(f"step {self._step} has no EMA, which therefore starts from its weights")
        source = self.buffers.master if self._stored_ema is None else self._stored_ema
        for values, average in slots.trained.pairs(source, row):
            average.copy_(values)
        self._stored_ema = None

    def _disk_is_free(self, link: SaverLink, step: int) -> bool:
        """At most one write is in flight, and none is queued. A slow one must not hold up the snapshots."""
        if not self._settings.flash_steps:
            link.await_write()
            return True
        hopeful = link.last_write_seconds <= SLOW_WRITE_SECONDS
        patience = SLOW_WRITE_SECONDS - (link.write_age() or 0) if hopeful else 0
        if all(self._peers.gather_json(link.write_ends_within(patience))):
            return True
        self._notify(f"skipping checkpoint-{step}, because checkpoint-{self._saved_step} is still being written")
        return False

    def _snapshot(self, link: SaverLink, progress: Progress, ema_weight: float, write: bool) -> None:
        # With a write due, the last one has ended. A lone slot is used only then.
        slot = next(slot for slot in reversed(self._rota) if write or slot != self._writing)
        self._rota.insert(0, self._rota.pop(self._rota.index(slot)))
        self._snapshot_step = progress.step
        if write:
            self._writing, self._saved_step = slot, progress.step
        link.snapshot(slot, Label.of(progress, self._job, self._settings.has_ema), ema_weight, write)

    def _write_last(self, link: SaverLink, progress: Progress) -> None:
        if progress.step == self._snapshot_step:
            link.write(self._rota[0], Label.of(progress, self._job, self._settings.has_ema))
        else:
            self._snapshot(link, progress, ema_weight=0.0, write=True)
            link.await_copy()
        link.await_write()

    def _save_blocking(self, progress: Progress) -> None:
        self._checkpointer.save(progress)
        self._saved_step = progress.step
        self._on_saved(progress.step)
        if self._machines.keeps_area:
            self._area.empty()  # A snapshot that this job resumed from is now out of date.

    def _newest_on_disk(self) -> int | None:
        return newest_step(self._settings, self._folder, self._peers)
