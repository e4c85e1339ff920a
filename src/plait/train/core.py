"""A rank's training state, and the step that advances it. The command line and `plait.Engine` both stand on this."""

import dataclasses
import math
import resource
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.checkpoint.trainer_state import TrainerState
from plait.config.snapshot import FlashSettings
from plait.device.transfers import download, upload
from plait.errors import Notify
from plait.layout.shard_plan import ShardPlan
from plait.monitor.metrics import strict
from plait.optim.adamw import AdamW, Hyperparameters
from plait.optim.loss_scale import LossScale
from plait.parallel.mesh import Mesh
from plait.parallel.timeline import Timeline
from plait.snapshot.manager import CheckpointManager
from plait.state.buffers import FlatBuffers
from plait.state.reducer import GradientReducer
from plait.state.replicas import broadcast_owned, sum_replica_gradients


class Saving(NamedTuple):
    """Where and how a run saves."""

    settings: FlashSettings
    folder: Path
    identity: str  # Of the model.
    model_files: Mapping[str, Path]
    on_saved: Callable[[int], None]


class Outcome(NamedTuple):
    """Of a step; the same on every rank."""

    loss: float
    grad_norm: float
    skipped: bool
    stop: bool  # Some rank was asked to stop.
    peak_memory: int  # In bytes, on the fullest rank.


class Core:
    """All methods are collectives. A step is: backward passes (see `overlap.expect`), `update`, then `end_step`."""

    def __init__(
        self,
        plan: ShardPlan,
        dtype: torch.dtype,
        mesh: Mesh,
        saving: Saving | None,
        notify: Notify,
        *,
        overlap: bool = True,
    ) -> None:
        self.mesh, self.notify = mesh, notify
        self._saves_moments = not (saving and saving.settings.save_only_model)
        self.vault = None
        if saving:
            settings, folder, identity, model_files, on_saved = saving
            self.vault = CheckpointManager(settings, folder, plan, dtype, mesh, model_files, notify, on_saved, identity)
        try:
            self.buffers = FlatBuffers(plan, mesh.rank, dtype, mesh.device, shareable=self.vault is not None)
            if self.vault:
                self.vault.attach(self.buffers)
            self.timeline = Timeline(mesh.device)
            self.overlap = GradientReducer(self.buffers, mesh, self.timeline, enabled=overlap)
            self.adamw = AdamW(self.buffers)
        except BaseException:
            self.abandon()
            raise
        self.loss_scale = LossScale.initial(dynamic=dtype == torch.float16)
        self.progress = TrainerState(0, {})

    def restore(self, initialise: Callable[[FlatBuffers], None]) -> TrainerState | None:
        """Resume the newest whole state, or else have `initialise` fill the owned masters and frozen weights."""
        resumed = self.vault.resume() if self.vault else None
        if resumed is None:
            initialise(self.buffers)
        else:
            self.progress = resumed
            self.notify(f"resumed from step {resumed.step}")
        broadcast_owned(self.buffers, self.mesh)
        if resumed is not None:
            self._load_optimizer(resumed.trainer["optimizer"])
        self.timeline.step = self.progress.step + 1
        self.buffers.round_masters()
        self.overlap.start_gathers()
        self.overlap.await_gathers()
        if self.vault:
            self.vault.start(self.progress.step)
        return resumed

    def update(
        self,
        groups: Sequence[tuple[Hyperparameters, Collection[str]]],
        loss: Tensor,
        max_grad_norm: float | None,
        *,
        stop: bool = False,
    ) -> Outcome:
        """Apply the gradients of `loss_scale * loss`, where the loss is the sum of every rank's `loss`."""
        used = self._end_backward()
        with self.timeline.span("reduce_wait"):
            self.overlap.finish_reduction()
            sum_replica_gradients(self.buffers, self.mesh)
            unused = self._unused_on_all_ranks(used)
        if self.vault:
            # No rank gets past the sum below, and changes its state, while any rank still copies the old one.
            with self.timeline.span("save_wait"):
                self.vault.before_update()
        with self.timeline.span("update"):
            totals = self._sum_over_world(loss, stop)
            norm = totals[0].sqrt() / self.loss_scale.value
            clip = ((norm + 1e-6) / max_grad_norm).clamp(min=1) if max_grad_norm else torch.ones_like(norm)
            self.adamw.step(groups, clip * self.loss_scale.value, ~(norm + totals[1]).isfinite(), unused)
            self.timeline.step += 1  # The gathers belong to the step whose forward pass they feed.
            self.overlap.start_gathers()
        # `end_step` reads these. Queued here, they arrive within the step's one wait for the device.
        self._downloaded = download(self.adamw.updates), self._extras() if self.vault else {}
        return self._read_outcome(totals)

    def end_step(self, record: dict[str, Any], state: Mapping[str, Any]) -> None:
        """Offer the new state for saving, with the step's metrics and the caller's own JSON `state`."""
        updates, extras = self._downloaded
        optimizer = {
            "updates": self.adamw.counts(updates),
            "loss_scale": dataclasses.asdict(self.loss_scale),
            "moments_always_saved": self._saves_moments,
        }
        trainer = {**state, "optimizer": optimizer, "record": strict(record)}
        self.progress = TrainerState(self.progress.step + 1, trainer, extras)
        if self.vault:
            self.vault.after_step(self.progress)

    def finish(self) -> None:
        """Make the last step durable."""
        self.overlap.await_gathers()
        if self.vault and self.progress.step:
            self.vault.finish(self.progress)
        else:
            self.abandon()

    def abandon(self) -> None:
        """After a failure: leave the snapshots for the next start. Not a collective."""
        if self.vault:
            self.vault.abandon()

    def _end_backward(self) -> Collection[str] | None:
        """The parameters that had a gradient here, or None if all always do. One that no rank lists is left alone."""
        return None

    def _extras(self) -> dict[str, Tensor]:
        """Start to download `TrainerState.extras`."""
        return {}

    def _unused_on_all_ranks(self, used: Collection[str] | None) -> set[str]:
        """The hosts settle this among themselves, since an answer from the device would have to be waited for."""
        if used is None:
            return set()
        names = self.adamw.names
        uses = self.mesh.control.all_reduce(torch.tensor([name in used for name in names], dtype=torch.int32))
        return {name for name, count in zip(names, uses.tolist(), strict=True) if not count}

    def _sum_over_world(self, loss: Tensor, stop: bool) -> Tensor:
        """The step's one collective of all devices: squared norm, loss, stop, and each rank's memory."""
        world, device = self.mesh.world, self.mesh.device
        memory = [peak_memory(device) if rank == world.index else 0 for rank in range(world.size)]
        known = upload(torch.tensor([stop, *memory], dtype=torch.float64), device)
        measured = torch.stack((self.adamw.owned_square_sum(), loss.detach().double()))
        return world.all_reduce(torch.cat((measured, known)))

    def _read_outcome(self, totals: Tensor) -> Outcome:
        square_sum, loss, stop, *memory = totals.tolist()  # The step is all queued; only now does the host wait.
        norm = math.sqrt(square_sum) / self.loss_scale.value
        skipped = not math.isfinite(norm + loss)
        if skipped:
            self.notify(f"step {self.progress.step + 1} is skipped: its loss or gradient is not finite")
        self.loss_scale.observe(skipped=skipped)
        return Outcome(loss, norm, skipped, stop > 0, int(max(memory)))

    def _load_optimizer(self, saved: Mapping[str, Any]) -> None:
        # If the checkpoint left the moments out, Adam's bias correction has to start again with them.
        if saved["moments_always_saved"] or self.mesh.world.all_reduce(self.buffers.state[2].sum()).item():
            self.adamw.load_counts(saved["updates"])
        if self.loss_scale.dynamic and saved["loss_scale"]["dynamic"]:
            self.loss_scale = LossScale(**saved["loss_scale"] | {"skips_in_a_row": 0})


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
