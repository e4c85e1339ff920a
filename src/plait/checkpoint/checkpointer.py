"""Blocking saves and resumes, done by the training ranks. For saves in the background, see snapshot/."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from plait.checkpoint.format.description import read_description
from plait.checkpoint.history.search import CheckpointSearch
from plait.checkpoint.loading.resume import restore
from plait.checkpoint.saving.save import save_checkpoint
from plait.checkpoint.trainer_state import TrainerState
from plait.config.checkpoint import SaveSettings
from plait.errors import Notify
from plait.parallel.group import Group
from plait.state.buffers import FlatBuffers
from plait.state.owned import Owned
from plait.storage.opening import open_store
from plait.storage.store import Store


class Checkpointer:
    """Every method is a collective of `peers`, a CPU group of all ranks, and fails alike on all of them."""

    def __init__(
        self,
        settings: SaveSettings,
        run_folder: Path,
        buffers: FlatBuffers,
        peers: Group,
        model_files: Mapping[str, Path],
        notify: Notify,
    ) -> None:
        self.settings = settings
        self.run_folder = run_folder
        self.buffers = buffers
        self.peers = peers
        self.model_files = read_description(model_files)
        self.notify = notify
        self.store = open_store(settings.location(run_folder), settings.save_timeout)

    def resume(self, ema: Tensor | None = None, search: CheckpointSearch | None = None) -> TrainerState | None:
        """Fill the extents that this rank owns, and those of `ema` if it is given. None means a new run."""
        owned = Owned.of(self.buffers)
        if ema is not None:
            owned = replace(owned, rows={**owned.rows, "ema": ema})
        return restore(self.settings, self.run_folder, self.buffers.plan, owned, self.peers, self.notify, search)

    def save(self, state: TrainerState) -> None:
        self.save_in(self.store, self.settings, state)

    def save_in(self, store: Store, settings: SaveSettings, state: TrainerState) -> None:
        buffers = self.buffers
        plan, dtype, owned = buffers.plan, buffers.parameters.dtype, {buffers.map.rank: Owned.of(buffers)}
        save_checkpoint(store, settings, plan, dtype, state, self.model_files, self.peers, owned, self.notify)
