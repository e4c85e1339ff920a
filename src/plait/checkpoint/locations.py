"""Where a run kept its checkpoints before. To change or forget --checkpoint-dir must not start it again from step 0."""

import os
from pathlib import Path

from plait.checkpoint.lineage import canonical
from plait.config.checkpoint import SaveSettings, absolute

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
    return os.access(run_folder / _NOTE, os.R_OK) and location in map(canonical, _noted(run_folder))


def _noted(run_folder: Path) -> list[str]:
    try:
        return list(filter(None, (run_folder / _NOTE).read_text("utf-8", errors="replace").splitlines()))
    except FileNotFoundError:
        return []
