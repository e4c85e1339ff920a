"""A state's lineage: which run it belongs to, and which jobs led up to it. Every checkpoint and snapshot has one.

A *run* is what an --output-dir holds, and a *job* is one start of it. A path and a step number would not do, because
folders are moved, copied and restored, and after a rollback a step is trained twice.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

KEY = "lineage"  # In the trainer state.


class FolderIdentity(BaseModel, frozen=True):
    """A move keeps a folder's inode, and a restore from a backup keeps its path. A copy keeps neither."""

    path: str
    inode: int | None

    @classmethod
    def of(cls, folder: Path) -> Self:
        return cls(path=os.path.realpath(folder), inode=inode_of(folder))


class JobRecord(BaseModel, frozen=True):
    id: str
    start: int  # The step that it went on from.
    began: float  # Unix time.


class CheckpointRef(BaseModel, frozen=True):
    """The checkpoint that --resume-from names. It has no path, so that it stays the same when its folder moves."""

    name: str
    step: int
    digest: str


class Lineage(BaseModel, frozen=True):
    run: str  # Random. A copy of a run's folder gets a new one, and keeps the jobs.
    folder: FolderIdentity
    location: str  # Of the checkpoints, as `canonical` spells it.
    jobs: tuple[JobRecord, ...] = ()  # Oldest first. Each made the steps up to the start of the next.
    source: CheckpointRef | None = None  # Another run's checkpoint, from which this run began.
    resume_from: CheckpointRef | None = None  # As the last job was given it.
    kept: tuple[int, ...] = ()  # The steps that the run was rolled back to, which retention keeps.

    @classmethod
    def of(cls, trainer: Mapping[str, Any]) -> Self | None:
        """None for a state that was saved before Plait recorded lineages."""
        with suppress(ValidationError):
            return cls.model_validate(trainer.get(KEY))
        return None

    @property
    def saves_in_its_folder(self) -> bool:
        return Path(self.location).is_relative_to(self.folder.path)

    def includes(self, other: "Lineage", step: int, reached: float) -> bool:
        """Whether the state that `other` had at `step` is an ancestor of this lineage's state at step `reached`."""
        maker = next((job for job in reversed(other.jobs) if job.start < step), other.jobs[0] if other.jobs else None)
        ends = [*(job.start for job in self.jobs[1:]), reached]
        return any(job == maker and step <= end for job, end in zip(self.jobs, ends, strict=False))

    def has_left(self, other: "Lineage", step: int, reached: float) -> bool:
        """Whether that state is on an abandoned branch: a later job has resumed from an earlier step."""
        if not self.jobs or not other.jobs or self.jobs[-1] in other.jobs or self.includes(other, step, reached):
            return False
        return other.jobs[-1].began < self.jobs[-1].began

    def owns(self, other: "Lineage | None", written_for: str | None, step: int, reached: float) -> bool:
        """Whether this run may move and remove a checkpoint in its checkpoint dir.

        It owns what it saved, and what the user copied there for it. `other` is the checkpoint's lineage. For a
        checkpoint without one, `written_for` is the run folder that its settings name.
        """
        if other is None:
            return self.saves_in_its_folder or written_for == self.folder.path
        if other.run == self.run:
            return True
        if other.location == self.location:  # It lies where another run saved it.
            return self.saves_in_its_folder and other.folder.path == self.folder.path
        return self.saves_in_its_folder or self.includes(other, step, reached)


def written_for(trainer: Mapping[str, Any]) -> str | None:
    """The --output-dir of the job that saved a state. `plait.Engine` stores no settings."""
    given = trainer.get("settings", {}).get("output_dir")
    return os.path.realpath(given) if given else None


def state_digest(trainer: Mapping[str, Any]) -> str:
    """A digest of the step's metrics. It tells two states of the same step apart, however each is stored."""
    return digest(json.dumps(trainer.get("record"), sort_keys=True))


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def canonical(location: str) -> str:
    """One spelling for each folder or URL, so that locations can be compared."""
    location = location.removeprefix("file://")
    return location.rstrip("/") if "://" in location else os.path.realpath(os.path.expanduser(location))


def inode_of(folder: Path) -> int | None:
    try:
        return folder.stat().st_ino
    except OSError:
        return None
