"""One rank's snapshots: files in its folder of the area.

    origin.json   the run, and its shard plan
    model/        the model's config and tokenizer (rank 0 only)
    frozen        the frozen weights that the rank owns, which all its slots share
    K.state       slot K: a row each of masters, two moments and perhaps the EMA, with the owned extents back to back
    K.json        slot K's label

A label is removed before its slot changes, and renamed into place after. So whenever a process dies, a slot that has
a label is whole.
"""

import base64
import contextlib
import os
import shutil
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import BaseModel
from torch import Tensor

from plait.checkpoint.trainer_state import TrainerState
from plait.layout.shard_map import Extent, ShardMap
from plait.snapshot.shm_directory import SnapshotMetadata
from plait.state.buffers import STATE_ROWS
from plait.state.ipc import map_file
from plait.state.owned import Owned

ROWS = (*STATE_ROWS, "ema")
EMA_ROW = ROWS.index("ema")
MAX_SLOTS = 3


class SlotMetadata(BaseModel):
    job: str  # A restarted job may take a step again with other settings, so slots of two jobs never mix.
    step: int
    has_ema: bool
    trainer: dict[str, Any]
    extras: str  # A safetensors file, in base64.

    @classmethod
    def of(cls, progress: TrainerState, job: str, has_ema: bool) -> Self:
        extras = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in progress.extras.items()}
        encoded = base64.b64encode(safetensors.torch.save(extras)).decode()
        return cls(job=job, step=progress.step, has_ema=has_ema, trainer=progress.trainer, extras=encoded)

    def progress(self) -> TrainerState:
        return TrainerState(self.step, self.trainer, safetensors.torch.load(base64.b64decode(self.extras)))


class Packing:
    """A buffer's owned extents, laid back to back."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self.extents: list[Extent] = []
        self.size = 0
        self._runs: list[range] = []  # Of the buffer. Neighbours are joined, for fewer and longer copies.
        for extent in extents:
            self.extents.append(extent._replace(offset=self.size))
            self.size += extent.size
            start = self._runs.pop().start if self._runs and self._runs[-1].stop == extent.offset else extent.offset
            self._runs.append(range(start, extent.offset + extent.size))

    def pairs(self, buffer: Tensor, packed: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching stretches of a flat buffer and of its packed form."""
        return zip(self.stretches(buffer), self.parts(packed), strict=True)

    def stretches(self, buffer: Tensor) -> list[Tensor]:
        return [buffer[run.start : run.stop] for run in self._runs]

    def parts(self, packed: Tensor) -> list[Tensor]:
        return list(packed.split([len(run) for run in self._runs]))


class Slots:
    def __init__(self, folder: Path, shard_map: ShardMap, dtype: torch.dtype) -> None:
        self.folder = folder
        self.trained, self.frozen = Packing(shard_map.owned), Packing(shard_map.owned_frozen)
        self._map, self._dtype = shard_map, dtype
        self._held: dict[str, int] = {}

    def nbytes(self, count: int, has_ema: bool) -> int:
        return count * self._slot_bytes(has_ema) + self.frozen.size * self._dtype.itemsize

    def set_up(self, metadata: SnapshotMetadata, model_files: Mapping[str, bytes]) -> None:
        self.folder.mkdir(exist_ok=True)
        for name, content in model_files.items():
            (self.folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            _replace(self.folder, f"model/{name}", content)
        _replace(self.folder, "origin.json", metadata.model_dump_json().encode())

    def hold(self, slots: Iterable[int], *, create: bool) -> None:
        """Keep the slots' files open for as long as this object lives, so that they work on if they are removed."""
        for name in {"frozen", *(f"{slot}.state" for slot in slots)} - self._held.keys():
            self._held[name] = os.open(self.folder / name, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
            weakref.finalize(self, os.close, self._held[name])

    def is_intact(self) -> bool:
        return (self.folder / "origin.json").exists() and all(os.fstat(file).st_nlink for file in self._held.values())

    def rebuild(
        self,
        metadata: SnapshotMetadata,
        model_files: Mapping[str, bytes],
        slots: list[int],
        committed: Mapping[int, SlotMetadata],
    ) -> "Slots":
        """New files in place of removed ones, with the same contents."""
        shutil.rmtree(self.folder, ignore_errors=True)
        new = Slots(self.folder, self._map, self._dtype)
        new.set_up(metadata, model_files)
        new.hold(slots, create=True)
        # The first slot has the EMA even before it has a label.
        for name in {"frozen", *(f"{slot}.state" for slot in (slots[0], *committed))}:
            shutil.copyfile(self._file(name), new._file(name))
        for slot, slot_metadata in committed.items():
            new.slot_metadata(slot, slot_metadata)
        return new

    def model_files(self) -> dict[str, bytes]:
        folder = self.folder / "model"
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    def reserve(self, slot: int, has_ema: bool) -> Tensor:
        """Take the memory now and keep what it holds. Touching a page that a full tmpfs cannot supply is a SIGBUS."""
        _allocate(self._file("frozen"), self.frozen.size * self._dtype.itemsize)
        _allocate(self._file(f"{slot}.state"), self._slot_bytes(has_ema))
        return self.rows(slot, has_ema)

    def rows(self, slot: int, has_ema: bool) -> Tensor:
        count, size = len(STATE_ROWS) + has_ema, self.trained.size
        return map_file(self._file(f"{slot}.state"), count * size, torch.float32).view(count, size)

    def frozen_weights(self) -> Tensor:
        return map_file(self._file("frozen"), self.frozen.size, self._dtype)

    def owned(self, rows: Tensor) -> Owned:
        named = dict(zip(ROWS, rows, strict=False))
        return Owned(self.trained.extents, named, self.frozen.extents, self.frozen_weights())

    def committed(self) -> dict[int, SlotMetadata]:
        """Of the whole slots."""
        found = {}
        for slot in range(MAX_SLOTS):
            with contextlib.suppress(OSError, ValueError):
                slot_metadata = SlotMetadata.model_validate_json((self.folder / f"{slot}.json").read_bytes())
                self.owned(self.rows(slot, slot_metadata.has_ema))  # Fails if a file is missing or short.
                found[slot] = slot_metadata
        return found

    def slot_metadata(self, slot: int, slot_metadata: SlotMetadata) -> None:
        _replace(self.folder, f"{slot}.json", slot_metadata.model_dump_json().encode())

    def invalidate(self, slot: int) -> None:
        (self.folder / f"{slot}.json").unlink(missing_ok=True)

    def keep_only(self, kept: int) -> None:
        for slot in set(range(MAX_SLOTS)) - {kept}:
            self.invalidate(slot)
            (self.folder / f"{slot}.state").unlink(missing_ok=True)

    def _file(self, name: str) -> Path:
        return Path(f"/proc/self/fd/{self._held[name]}") if name in self._held else self.folder / name

    def _slot_bytes(self, has_ema: bool) -> int:
        return (len(STATE_ROWS) + has_ema) * self.trained.size * torch.float32.itemsize


def _allocate(path: Path, nbytes: int) -> None:
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if nbytes:
            os.posix_fallocate(file, 0, nbytes)
    finally:
        os.close(file)


def _replace(folder: Path, name: str, content: bytes) -> None:
    (folder / "unfinished").write_bytes(content)
    (folder / "unfinished").replace(folder / name)
