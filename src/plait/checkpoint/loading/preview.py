"""A look at the checkpoint that a run would resume from, before there are any ranks."""

import atexit
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plait.checkpoint.catalog import Catalog, Folder
from plait.checkpoint.format.manifest import MANIFEST
from plait.checkpoint.history.record import History
from plait.checkpoint.history.search import CheckpointSearch
from plait.config.checkpoint import SaveSettings
from plait.errors import Damage, StoreError
from plait.parallel.group import Group


@dataclass(frozen=True)
class ResumePreview:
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


def peek(settings: SaveSettings, run_folder: Path) -> ResumePreview | None:
    return preview_resume(CheckpointSearch(settings, History(settings, run_folder, Group()), Group(), lambda _: None))


def preview_resume(survey: CheckpointSearch) -> ResumePreview | None:
    """What `restore` would take, as far as this machine's manifests and descriptions tell. Tensors are not looked at.

    None does not mean that the run starts afresh: another machine may hold the checkpoint.
    """
    location = survey.settings.resume_from
    try:
        if survey.rollback:
            try:
                return _peek_into(Folder(survey.open(location := survey.rollback.location), ""))
            except Damage:
                if survey.rollback.is_asked_for:
                    raise
        for place in [] if survey.names_newer else survey.newest_first():
            location = place.store.location
            if peeked := _newest(Catalog(place.store), survey.usable(place)):
                return peeked
        if not (location := survey.settings.resume_from):
            return None
        folder = Folder(survey.open(location), "")
        if MANIFEST in folder.sizes:
            return _peek_into(folder)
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
                return _peek_into(folder)
            except Damage as damage:
                problems.append(str(damage))
    if problems:
        raise none_whole(catalog.store.location, problems)
    return None


def _peek_into(folder: Folder) -> ResumePreview:
    manifest = folder.manifest
    files = {name: folder.reader(manifest).read_file(name) for name in manifest.description}
    return ResumePreview(manifest.step, manifest.trainer, files)
