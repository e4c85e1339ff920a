"""What a trainer sees of saving."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from plait.checkpoint.checkpointer import Checkpointer
from plait.checkpoint.flash.settings import FlashSettings
from plait.checkpoint.progress import Progress
from plait.layout.shard_plan import ShardPlan
from plait.optim.buffers import FlatBuffers
from plait.parallel.mesh import Mesh


class Vault:
    def __init__(
        self,
        settings: FlashSettings,
        run_folder: Path,
        plan: ShardPlan,
        dtype: torch.dtype,
        mesh: Mesh,
        model_files: Mapping[str, Path],
        notify: Callable[[str], None],
        on_saved: Callable[[int], None],
        identity: str,
    ) -> None:
        self.buffers = FlatBuffers(plan, mesh.rank, dtype, mesh.device)
        self._settings, self._on_saved = settings, on_saved
        self._checkpointer = Checkpointer(settings, run_folder, self.buffers, mesh.control, model_files, notify)
        self._durable: int | None = None

    def resume(self) -> Progress | None:
        return self._checkpointer.resume()

    def start(self, step: int) -> None:
        pass

    def before_update(self) -> float:
        return 0.0

    def after_step(self, progress: Progress) -> None:
        if self._settings.save_steps and progress.step % self._settings.save_steps == 0:
            self._save(progress)

    def finish(self, progress: Progress) -> None:
        if progress.step != self._durable:
            self._save(progress)
        self._checkpointer.close()

    def abandon(self) -> None:
        self._checkpointer.close()

    def _save(self, progress: Progress) -> None:
        self._checkpointer.save(progress)
        self._durable = progress.step
        self._on_saved(progress.step)
