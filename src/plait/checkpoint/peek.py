"""A look at the checkpoint that a run would resume from, before there are any ranks."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.checkpoint.catalog import Catalog, Folder
from plait.checkpoint.faults import Damage, StoreError
from plait.checkpoint.locations import earlier_locations
from plait.checkpoint.manifest import MANIFEST
from plait.checkpoint.settings import SaveSettings
from plait.checkpoint.store import open_store


@dataclass(frozen=True)
class Peeked:
    step: int
    trainer: dict[str, Any]
    description: dict[str, bytes]

    def copy_description(self) -> Path:
        """A folder of the config and tokenizer, which no rotation can take away. It lasts as long as this process."""
        copy = Path(tempfile.mkdtemp(prefix="plait-model-"))
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        for name, data in self.description.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(data)
        return copy


def peek(settings: SaveSettings, run_folder: Path) -> Peeked | None:
    """The newest checkpoint on this machine whose manifest and description are whole; tensors are not looked at.

    None does not mean that the run starts afresh: another machine may hold the checkpoint.
    """
    location = settings.location(run_folder)
    try:
        catalog = Catalog(open_store(location, settings.save_timeout))
        catalog.refuse_foreign()
        if peeked := _newest(catalog):
            return peeked
        for location in earlier_locations(settings, run_folder):
            if peeked := _newest(Catalog(open_store(location, settings.save_timeout))):
                return peeked
        if not settings.resume_from:
            return None
        location = settings.resume_from
        folder = Folder(open_store(location, settings.save_timeout), "")
        return _peek_into(folder) if MANIFEST in folder.sizes else _newest(Catalog(folder.store))
    except OSError as error:
        raise StoreError(f"cannot look for checkpoints in {location}: {error}") from None


def none_whole(location: str, problems: list[str]) -> Damage:
    return Damage(
        f"no checkpoint in {location} is whole: {'; '.join(problems)}. Nothing was changed. Restore those files or "
        "bring back the machine that holds them; to start again from step 0, use a new folder."
    )


def _newest(catalog: Catalog) -> Peeked | None:
    problems = []
    for step in reversed(catalog.steps):
        if (folder := catalog.at(step)) and MANIFEST in folder.sizes and not folder.is_unfinished:
            try:
                return _peek_into(folder)
            except Damage as damage:
                problems.append(str(damage))
    if problems:
        raise none_whole(catalog.store.location, problems)
    return None


def _peek_into(folder: Folder) -> Peeked:
    manifest = folder.manifest
    files = {name: folder.reader(manifest).read_file(name) for name in manifest.description}
    return Peeked(manifest.step, manifest.trainer, files)
