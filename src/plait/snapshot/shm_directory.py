"""Where a run keeps its snapshots on one machine: a private folder in /dev/shm, which the run's folder names.

Every process of a job holds a shared lock on it. The kernel drops the lock of a process that dies, so an area that
can be locked exclusively is a dead job's.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from plait.checkpoint.format.tensor_file import torch_name
from plait.checkpoint.history.lineage import FolderIdentity, inode_of
from plait.checkpoint.history.record import History, Record, is_copy, locate, read_record
from plait.config.checkpoint import SaveSettings
from plait.errors import PlaitError
from plait.layout.shard_plan import ShardPlan
from plait.state.buffers import FlatBuffers

RAM = Path("/dev/shm")
FORMAT_VERSION = 1
RUN_ID_FILE = "run-id"  # In the run's folder. It names the snapshots that may be resumed, and not the run.
_ON_DISK_FILE = "on-disk"  # In an area whose newest snapshot has been written as a checkpoint.


class SnapshotMetadata(BaseModel):
    """All that it takes to turn a rank's snapshots into a checkpoint with no trainer."""

    version: int = FORMAT_VERSION
    host: str
    folder: Path
    run_id: str | None
    identity: str
    plan: ShardPlan
    dtype: str
    settings: SaveSettings
    # Snapshots from before lineages lack these.
    run: str | None = None
    inode: int | None = None  # Of the folder.
    began: float = 0.0  # When the job did.

    @classmethod
    def of(
        cls, history: History, run_id: str | None, identity: str, buffers: FlatBuffers, settings: SaveSettings
    ) -> Self:
        return cls(
            host=socket.gethostname(),
            folder=history.folder.resolve(),
            run_id=run_id,
            identity=identity,
            plan=buffers.plan,
            dtype=torch_name(buffers.parameters.dtype),
            settings=settings,
            run=history.lineage.run,
            inode=inode_of(history.folder),
            began=history.began,
        )

    def locate(self) -> Path | None:
        """Where the run's folder is now, if that can be told."""
        if self.run is not None:
            return locate(FolderIdentity(path=str(self.folder), inode=self.inode), self.run)
        return self.folder if self.run_id is not None and self.run_id == read_run_id(self.folder) else None

    def is_current(self) -> bool:
        """Whether the run's folder is to be found, and no job has since gone on from another state."""
        return (folder := self.locate()) is not None and self.run_id == read_run_id(folder)

    def is_elsewhere(self, run_folder: Path) -> bool:
        """Whether `run_folder` is a mere copy of the run's, judged by the snapshots alone."""
        return self.run is None and (folder := self.locate()) is not None and not folder.samefile(run_folder)

    def is_superseded(self, shm: "ShmDirectory", record: Record | None) -> bool:
        """Whether a later job of the run has used this area on other machines, and not these snapshots."""
        if record is None or record.area != shm.path.name or self.run not in (None, record.lineage.run):
            return False
        return record.recency[0] > self.began


class ShmDirectory:
    def __init__(self, path: Path, lock: int | None = None) -> None:
        self.path = path
        self.lock = lock

    @classmethod
    def of(cls, run_folder: Path) -> Self:
        """The one that the folder's last job worked in."""
        record = read_record(run_folder)
        return cls.named_after(run_folder) if record and is_copy(run_folder, record) else cls.noted_by(run_folder)

    @classmethod
    def named_after(cls, run_folder: Path) -> Self:
        return cls(RAM / name_of(run_folder))

    @classmethod
    def noted_by(cls, run_folder: Path) -> Self:
        """The one that the folder names. A copy names the original's."""
        if record := read_record(run_folder):
            if re.fullmatch(rf"plait-{os.getuid()}-[0-9a-f-]+", record.area or ""):
                return cls(RAM / str(record.area))
        elif run_id := read_run_id(run_folder):  # It is from before lineages, and may have moved.
            for shm in [cls.named_after(run_folder), *cls.all()]:
                with contextlib.suppress(PlaitError):
                    if shm.exists() and (metadata := shm.any_metadata()) and metadata.run_id == run_id:
                        return shm
        return cls.named_after(run_folder)

    @classmethod
    def all(cls) -> list[Self]:
        """This user's areas on this machine."""
        return [cls(path) for path in sorted(RAM.glob(f"plait-{os.getuid()}-*")) if _is_private(path)]

    def exists(self) -> bool:
        # The second look is for an area that another job removed just now.
        if os.path.lexists(self.path) and not _is_private(self.path) and os.path.lexists(self.path):
            raise PlaitError(f"{self.path} is not a private folder of yours, so it cannot hold snapshots; remove it")
        return self.path.exists()

    def rank_folder(self, rank: int) -> Path:
        return self.path / f"rank-{rank}"

    def ranks(self) -> list[int]:
        return sorted(int(path.parent.name.removeprefix("rank-")) for path in self.path.glob("rank-*/origin.json"))

    def metadata(self, rank: int) -> SnapshotMetadata | None:
        try:
            stored = json.loads((self.rank_folder(rank) / "origin.json").read_bytes())
            if stored["version"] != FORMAT_VERSION:
                raise PlaitError(
                    f"another version of Plait left snapshots in {self.path}; persist or free them with it"
                )
            return SnapshotMetadata.model_validate(stored)
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def any_metadata(self) -> SnapshotMetadata | None:
        return next(filter(None, map(self.metadata, self.ranks())), None)

    def nbytes(self) -> int:
        total = 0
        for folder, _, names in os.walk(self.path):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    total += os.stat(Path(folder, name)).st_blocks * 512
        return total

    def hold(self) -> None:
        """Make the area if need be, and mark it as a live job's until `release`."""
        if self._locks_path():
            return
        self.release()  # It may have been removed.
        for _ in range(1000):  # Another job's sweep may lock it, or remove it while it is empty.
            self.path.mkdir(mode=0o700, exist_ok=True)
            if self.exists() and self._take(fcntl.LOCK_SH):
                return
            time.sleep(0.01)
        raise PlaitError(f"another process has locked this run's snapshots in {self.path}; let it end, then try again")

    def release(self) -> None:
        if self.lock is not None:
            os.close(self.lock)
            self.lock = None

    @contextlib.contextmanager
    def claimed(self) -> Iterator[bool]:
        """Keep every job out. Yields False if the area is in use, or is not there."""
        try:
            yield self.exists() and self._take(fcntl.LOCK_EX)
        finally:
            self.release()

    def in_use(self) -> bool:
        with ShmDirectory(self.path).claimed() as idle:
            return not idle and self.exists()

    def wait_until_idle(self, seconds: float) -> bool:
        """Wait for the savers of a job that has died, which are putting its last snapshot on disk."""
        deadline = time.monotonic() + seconds
        while (busy := self.in_use()) and time.monotonic() < deadline:
            time.sleep(0.05)
        return not busy

    def note_on_disk(self, is_on_disk: bool) -> None:
        with contextlib.suppress(OSError):
            (self.path / _ON_DISK_FILE).touch() if is_on_disk else (self.path / _ON_DISK_FILE).unlink()

    def is_unneeded(self) -> bool:
        """Whether nothing is lost by freeing it. A folder that cannot be found may have been moved, not deleted."""
        if (metadata := self.any_metadata()) is None:
            return True
        if metadata.host != socket.gethostname():  # Another container's, whose folders this one may not see.
            return False
        if not any(self.path.glob("rank-*/?.json")):
            return True
        if (folder := metadata.locate()) is None:
            return (self.path / _ON_DISK_FILE).exists()
        return metadata.run_id != read_run_id(folder) and metadata.is_superseded(self, read_record(folder))

    def empty(self) -> None:
        for folder in self.path.glob("rank-*") if self._locks_path() else ():
            shutil.rmtree(folder, ignore_errors=True)

    def leave(self) -> None:
        """Release the area, and remove it if nothing was ever put in it."""
        if self._locks_path():
            with contextlib.suppress(OSError):
                self.path.rmdir()
        self.release()

    def remove(self) -> None:
        """Free the RAM, unless the area that this process locked is gone and a new job has made another."""
        if self._locks_path():
            shutil.rmtree(self.path, ignore_errors=True)

    def _take(self, kind: int) -> bool:
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            self.lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self.lock, kind | fcntl.LOCK_NB)
            if self._locks_path():
                return True
        self.release()
        return False

    def _locks_path(self) -> bool:
        try:
            return self.lock is not None and os.path.samestat(os.fstat(self.lock), self.path.stat())
        except FileNotFoundError:
            return False


def name_of(run_folder: Path) -> str:
    return f"plait-{os.getuid()}-{hashlib.sha256(os.fsencode(run_folder.resolve())).hexdigest()[:16]}"


def free_unneeded() -> list[ShmDirectory]:
    """Free the areas of dead jobs that no run can need. Returns those that are kept, though no folder claims them."""
    unclaimed = []
    for shm in ShmDirectory.all():
        # What cannot be judged stays.
        with contextlib.suppress(PlaitError, OSError), shm.claimed() as idle:
            if idle and shm.is_unneeded():
                shm.remove()
            elif idle and (metadata := shm.any_metadata()) and not metadata.is_current():
                unclaimed.append(shm)
    return unclaimed


def mark_run(run_folder: Path, run_id: str) -> None:
    """Disown every earlier snapshot of this folder, on whatever machine. Machines that share it write the same."""
    run_folder.mkdir(parents=True, exist_ok=True)
    with open(os.open(run_folder / RUN_ID_FILE, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
        print(run_id, file=file, flush=True)
        file.truncate()
        os.fsync(file.fileno())


def read_run_id(run_folder: Path) -> str | None:
    try:
        return (run_folder / RUN_ID_FILE).read_text(errors="replace").strip()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_private(path: Path) -> bool:
    try:
        found = path.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
