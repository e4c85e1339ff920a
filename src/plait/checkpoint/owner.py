"""A checkpoint dir outside a run's folder names its run, so that two runs never write there side by side."""

import fcntl
from pathlib import Path

from plait.checkpoint.history import locate
from plait.checkpoint.lineage import Lineage
from plait.errors import PlaitError
from plait.storage.store import Store

OWNER_FILE = ".plait-owner.json"
LOCK_FILE = ".lock"  # In a run's folder. The job that runs there holds it.
_LARGEST = 1 << 16


def claim(store: Store, lineage: Lineage) -> None:
    if not lineage.saves_in_its_folder:
        store.put(OWNER_FILE, lineage.model_dump_json(include={"run", "folder", "location"}).encode())


def rival(store: Store, lineage: Lineage, has_checkpoints: bool) -> Path | None:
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
        return not isinstance(error, FileNotFoundError)  # Without locks there is no telling.
    return False
