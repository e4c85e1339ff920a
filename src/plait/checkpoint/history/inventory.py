"""What the manifests in a checkpoint dir say of their checkpoints, gathered from all of the job's machines."""

import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from plait.checkpoint.catalog import Catalog, Folder
from plait.checkpoint.coordination import all_or_fail, joined_or_fail
from plait.checkpoint.format.manifest import MANIFEST
from plait.checkpoint.history.health import Health
from plait.checkpoint.history.lineage import Lineage, inode_of, state_digest, written_for
from plait.checkpoint.history.record import History
from plait.errors import PlaitError
from plait.parallel.group import Group
from plait.storage.store import Store


class CheckpointInfo(BaseModel, frozen=True):
    """A summary of a checkpoint. If its manifest cannot be read, it has only a step."""

    step: int
    saved_at: float = 0.0
    health: Health | None = None
    lineage: Lineage | None = None
    digest: str = ""
    resume_from: str | None = None  # The --resume-from of the job that saved it.
    # The rest identifies a checkpoint that an older Plait saved without a lineage.
    written_for: str | None = None
    is_logged: bool = False  # In the metrics of the run that is looking.


class CheckpointDir(NamedTuple):
    """A folder or URL in which a run saves, or once did."""

    store: Store
    name: str  # The first rank's, as `canonical` spells it.
    found: dict[int, CheckpointInfo]

    @property
    def newest(self) -> CheckpointInfo | None:
        return self.found[max(self.found)] if self.found else None


def checkpoints_in(store: Store, history: History, peers: Group) -> dict[int, CheckpointInfo]:
    """The checkpoints by step. A collective, in which one rank reads for all that see the same files."""

    def look() -> list[dict[str, Any]]:
        catalog = Catalog(store)
        catalog.refuse_foreign()
        described = (_describe(catalog, step, history) for step in catalog.steps)
        return [found.model_dump(mode="json") for found in described if found]

    view = "" if store.is_remote else f"{socket.gethostname()} {store.location} {inode_of(Path(store.location))}"
    reads = peers.gather_json(view).index(view) == peers.index
    seen = map(CheckpointInfo.model_validate, joined_or_fail(peers, look, only=reads))
    # Where machines differ about a step, the last to be saved is the one that would be loaded.
    return {found.step: found for found in sorted(seen, key=lambda found: (found.saved_at, found.is_logged))}


def checkpoint_at(open_location: Callable[[], Store], history: History, peers: Group) -> CheckpointInfo | None:
    """None if the location is not itself a checkpoint, or is out of reach. A collective."""

    def read() -> dict[str, Any] | None:
        with suppress(OSError, PlaitError):
            folder = Folder(open_location(), "")
            return _read(folder, history).model_dump(mode="json") if MANIFEST in folder.sizes else None
        return None

    seen = next(filter(None, all_or_fail(peers, read)), None)
    return CheckpointInfo.model_validate(seen) if seen else None


def _describe(catalog: Catalog, step: int, history: History) -> CheckpointInfo | None:
    try:
        if (folder := catalog.at(step)) is None or folder.is_unfinished:
            return None
        return _read(folder, history).model_copy(update={"step": step})
    except FileNotFoundError:  # The savers of the last job have removed it just now.
        return None
    except (PermissionError, PlaitError):  # Damaged, archived or of a newer format. It matters only if it is needed.
        return CheckpointInfo(step=step)


def _read(folder: Folder, history: History) -> CheckpointInfo:
    trainer, step = folder.manifest.trainer, folder.manifest.step
    lineage = Lineage.of(trainer)
    return CheckpointInfo(
        step=step,
        saved_at=folder.manifest.saved_at,
        health=Health.of(trainer, step),
        lineage=lineage,
        digest=state_digest(trainer),
        written_for=written_for(trainer),
        resume_from=trainer.get("settings", {}).get("resume_from"),
        is_logged=lineage is None and history.has_logged(trainer, step),
    )
