"""A preview of the checkpoint that a run would resume from, for the checks that come before any rank starts."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.checkpoint.catalog import Catalog, Folder
from plait.checkpoint.format.manifest import MANIFEST
from plait.checkpoint.format.source_map import Shapes
from plait.checkpoint.history.search import CheckpointSearch
from plait.errors import Damage, StoreError


@dataclass(frozen=True)
class ResumePreview:
    step: int
    trainer: dict[str, Any]
    description: dict[str, bytes]
    tensors: Shapes  # The model's, by the names that this state has for them.

    def copy_description(self) -> Path:
        """Copy the config and tokenizer to a folder that lasts as long as this process, safe from retention."""
        copy = Path(tempfile.mkdtemp(prefix="plait-model-"))
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        for name, data in self.description.items():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(data)
        return copy


def preview_resume(search: CheckpointSearch) -> ResumePreview | None:
    """What `restore` would take, as far as this machine's manifests and descriptions tell. Tensors are not looked at.

    None does not mean that the run starts afresh: another machine may hold the checkpoint.
    """
    location = search.settings.resume_from
    try:
        if search.rollback:
            try:
                return _preview(Folder(search.open(location := search.rollback.location), ""))
            except Damage:
                if search.rollback.is_asked_for:
                    raise
        for place in [] if search.names_newer else search.newest_first():
            location = place.store.location
            if preview := _newest(Catalog(place.store), search.usable(place)):
                return preview
        if not (location := search.settings.resume_from):
            return None
        folder = Folder(search.open(location), "")
        if MANIFEST in folder.sizes:
            return _preview(folder)
        return _newest(catalog := Catalog(folder.store), catalog.steps[::-1])
    except OSError as error:
        raise StoreError(f"cannot look for checkpoints in {location}: {error}") from None


def none_whole(location: str, problems: list[str]) -> Damage:
    return Damage(
        f"no checkpoint in {location} is whole: {'; '.join(problems)}. Nothing was changed. Restore those files or "
        "bring back the machine that holds them; to start again from step 0, use a new folder."
    )


def _newest(catalog: Catalog, steps: list[int]) -> ResumePreview | None:
    problems = []
    for step in steps:
        if (folder := catalog.at(step)) and MANIFEST in folder.sizes and not folder.is_unfinished:
            try:
                return _preview(folder)
            except Damage as damage:
                problems.append(str(damage))
    if problems:
        raise none_whole(catalog.store.location, problems)
    return None


def _preview(folder: Folder) -> ResumePreview:
    tensors = {key: it.shape for key, it in folder.manifest.tensors["model"].items()}
    return ResumePreview(folder.manifest.step, folder.manifest.trainer, folder.read_description(), tensors)
