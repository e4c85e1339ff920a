"""Which checkpoint dirs a run has used, and which run a checkpoint dir belongs to.

A run's folder lists its checkpoint dirs, so that changing or forgetting --checkpoint-dir does not restart it from step
0. A checkpoint dir outside a run's folder names its owner, so that two runs never save there side by side.
"""

import fcntl
import os
from pathlib import Path

from plait.checkpoint.history.lineage import Lineage, canonical
from plait.checkpoint.history.record import locate
from plait.config.checkpoint import SaveSettings, absolute
from plait.errors import PlaitError
from plait.storage.store import Store

OWNER_FILE = ".plait-owner.json"
LOCK_FILE = ".lock"  # In a run's folder. The job that runs there holds it.
_LARGEST = 1 << 16
_NOTE = ".checkpoint-dirs"  # A line for each, oldest first.


def earlier_locations(settings: SaveSettings, run_folder: Path) -> list[str]:
    """Newest first, without the present one."""
    places = [*reversed(_noted(run_folder)), absolute(str(run_folder))]
    return [place for place in dict.fromkeys(places) if place != absolute(settings.location(run_folder))]


def note_location(settings: SaveSettings, run_folder: Path) -> None:
    place, noted = absolute(settings.location(run_folder)), _noted(run_folder)
    if (noted or settings.checkpoint_dir) and noted[-1:] != [place]:
        run_folder.mkdir(parents=True, exist_ok=True)
        with open(run_folder / _NOTE, "a", encoding="utf-8") as note:
            print(place, file=note, flush=True)
            os.fsync(note.fileno())


def has_used(run_folder: Path, location: str) -> bool:
    """Whether the run in that folder has ever saved in `location`."""
    return os.access(run_folder / _NOTE, os.R_OK) and location in map(canonical, _noted(run_folder))


def _noted(run_folder: Path) -> list[str]:
    try:
        return list(filter(None, (run_folder / _NOTE).read_text("utf-8", errors="replace").splitlines()))
    except FileNotFoundError:
        return []


def claim(store: Store, lineage: Lineage) -> None:
    """Name this run as the owner of its checkpoint dir."""
    if not lineage.saves_in_its_folder:
        store.put(OWNER_FILE, lineage.model_dump_json(include={"run", "folder", "location"}).encode())


def conflicting_run(store: Store, lineage: Lineage, has_checkpoints: bool) -> Path | None:
    """The folder of another run that uses this location, as far as this machine can see."""
    if (owner := _other_owner(store, lineage)) is None:
        return None
    found = locate(owner.folder, owner.run)
    if found and has_checkpoints:
        return found
    folder = found or Path(owner.folder.path)  # A job that is still starting has not recorded its run yet.
    return folder if str(folder) != lineage.folder.path and _is_running(folder) else None


def check_claim(store: Store, lineage: Lineage) -> None:
    """Before each save: a run that started later, and could not see this one, may have taken the location."""
    if not lineage.saves_in_its_folder and (owner := _other_owner(store, lineage)):
        raise PlaitError(
            f"the run in {owner.folder.path} has taken {store.location} for its checkpoints, so this one cannot save "
            "there. Run the command again with a --checkpoint-dir of its own."
        )


def _other_owner(store: Store, lineage: Lineage) -> Lineage | None:
    try:
        owner = Lineage.model_validate_json(store.get(OWNER_FILE, _LARGEST))
    except (FileNotFoundError, PermissionError, ValueError):
        return None
    # A copy of a location brings the file along, but not the claim.
    return owner if owner.run != lineage.run and owner.location == lineage.location else None


def _is_running(folder: Path) -> bool:
    try:
        with (folder / LOCK_FILE).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)  # Without locks there is no telling, so assume that it runs.
    return False
