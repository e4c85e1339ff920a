"""The checkpoint folders that one machine sees, and how each is begun, committed, removed or set aside.

A checkpoint is committed as soon as a whole manifest exists on any machine. No manifest is written before every file is
durable on all of them. While a folder is being filled or emptied, it holds a list of Plait's files in it
(`UNFINISHED`). So after a crash it is not taken for a damaged checkpoint, and it is clear what may be removed.
"""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property
from itertools import count

from plait.checkpoint.format.blocks import CheckedReader
from plait.checkpoint.format.manifest import LARGEST_MANIFEST, MANIFEST, MARK_PATTERN, Manifest, is_inside
from plait.errors import Damage, PlaitError
from plait.storage.store import Store

UNFINISHED = ".plait-unfinished.json"
# The prefixes of checkpoints that are set aside: renamed, so that nothing resumes from them or removes them.
DAMAGED = "damaged-checkpoint-"
ABANDONED = "abandoned-checkpoint-"  # The run was rolled back to an earlier step.
REPLACED = "replaced-checkpoint-"  # A lossy checkpoint, while the exact state of its step is written.
_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]*)|\.checkpoint-(0|[1-9][0-9]*)\.partial")


class Folder:
    """One checkpoint's folder. Its listing and manifest are read once, and not refreshed."""

    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name
        self.is_partial = name.endswith(".partial")

    def __str__(self) -> str:
        return self.store.describe(self.name)

    def path(self, file: str) -> str:
        return f"{self.name}/{file}" if self.name else file

    @cached_property
    def sizes(self) -> dict[str, int]:
        return self.store.files(self.name)

    @cached_property
    def manifest_bytes(self) -> bytes:
        path, size = self.path(MANIFEST), self.sizes.get(MANIFEST)
        if size is None:
            raise Damage(f"{self.store.describe(path)} is missing")
        if size > LARGEST_MANIFEST:
            raise Damage(f"{self.store.describe(path)} is refused: at {size} bytes it is too large for a manifest")
        return self.store.get(path, size)

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.decode(self.manifest_bytes, self.store.describe(self.path(MANIFEST)))

    @cached_property
    def problem(self) -> str | None:
        """Why its manifest is unusable, or None. A manifest from a newer Plait is not damaged, so that raises."""
        try:
            self.manifest  # noqa: B018
        except Damage as damage:
            return str(damage)
        return None

    @property
    def is_unfinished(self) -> bool:
        return (self.is_partial or UNFINISHED in self.sizes or not self.sizes) and self.problem is not None

    @property
    def is_committed(self) -> bool:
        """A newer Plait's or an archived one does not count, so that retention never removes it."""
        with suppress(PlaitError, PermissionError):
            return self.problem is None
        return False

    @property
    def is_ours(self) -> bool:
        """Whether Plait wrote it. transformers' Trainer names its folders checkpoint-N too."""
        if self.is_partial or UNFINISHED in self.sizes or not self.sizes:
            return True
        marked = (name for name in self.sizes if name == MANIFEST or ".safetensors" in name)
        heads = (self.store.get(self.path(name), min(256, self.sizes[name])) for name in sorted(marked))
        return any(MARK_PATTERN.search(head) for head in heads)

    def reader(self, manifest: Manifest) -> CheckedReader:
        return CheckedReader(self.store, self.name, manifest.files, manifest.block_bytes)

    def read_description(self) -> dict[str, bytes]:
        """The model's config and tokenizer, with which a run can resume even if its --model is gone."""
        return {name: self.reader(self.manifest).read_file(name) for name in self.manifest.description}

    def begin(self, files: Collection[str]) -> None:
        self.store.make_folder(self.name)
        listing, listed = self.path(UNFINISHED), json.dumps({"files": list(files)}).encode()
        # It was a manifest, which a backup may share by a hard link, so it is not written in place.
        if UNFINISHED in self.store.files(self.name):
            self.store.put(f"{listing}.new", listed)
            self.store.rename(f"{listing}.new", listing)
        else:
            self.store.put(listing, listed)
        self.store.sync_folder(self.name)
        for folder in sorted(_subfolders(files)):
            self.store.make_folder(self.path(folder))

    def sync(self, files: Collection[str]) -> None:
        for folder in _subfolders(files):
            self.store.sync_folder(self.path(folder))
        self.store.sync_folder(self.name)
        self.store.sync_folder("")

    def commit(self, manifest: bytes | None, step: int) -> None:
        """Write the manifest, unless it is there already, and give the folder its name."""
        if manifest is not None:
            self.store.put(self.path(MANIFEST), manifest)
            self.store.sync_folder(self.name)
        self.store.remove(self.path(UNFINISHED))
        self.store.sync_folder(self.name)
        if self.is_partial:
            self.store.rename(self.name, final_name(step))
        self.store.sync_folder("")

    def remove(self) -> None:
        """Remove a committed checkpoint. Its manifest becomes the list of files, which works even on a full disk."""
        self.store.rename(self.path(MANIFEST), self.path(UNFINISHED))
        self.store.sync_folder(self.name)
        Folder(self.store, self.name).remove_unfinished()

    def remove_unfinished(self) -> None:
        """Remove the listed files. If the user has put others in the folder, those stay, and so does the list."""
        files = {*self._listed(), MANIFEST} & set(self.sizes)
        for file in sorted(files):
            self.store.remove(self.path(file))
        for folder in sorted(_subfolders(self._listed()), reverse=True):
            self.store.remove_folder(self.path(folder))
        if set(self.sizes) - files <= {UNFINISHED}:
            self.store.sync_folder(self.name)
            self.store.remove(self.path(UNFINISHED))
            self.store.remove_folder(self.name)

    def set_aside(self, step: int, prefix: str) -> str:
        """Move a checkpoint out of the way, and say where to."""
        taken = self.store.folders()
        names = (f"{prefix}{step}" + (f".{number}" if number > 1 else "") for number in count(1))
        name = next(name for name in names if name not in taken)
        self.move(name)
        return self.store.describe(name)

    def move(self, name: str) -> None:
        if self.store.is_remote:
            # The files by which `is_ours` knows the folder go last, in case of a crash on the way.
            for file in sorted(self.sizes, key=lambda file: (file == MANIFEST, ".safetensors" in file)):
                self.store.rename(self.path(file), f"{name}/{file}")
        else:
            self.store.rename(self.name, name)
            self.store.sync_folder("")

    def _listed(self) -> list[str]:
        if not 0 < self.sizes.get(UNFINISHED, 0) <= LARGEST_MANIFEST:
            return []
        try:
            files = json.loads(self.store.get(self.path(UNFINISHED), self.sizes[UNFINISHED]))["files"]
            return [file for file in files if is_inside(file)]
        except (ValueError, RecursionError, TypeError, KeyError):  # Half written, so no file came after it.
            return []
        except PermissionError:  # Archived, so it is left alone.
            return []


class Catalog:
    """The checkpoint folders in a store, each with its step."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.names = store.folders()
        self.folders = [
            (int(match[1] or match[2]), Folder(store, name)) for name in self.names if (match := _NAME.fullmatch(name))
        ]

    @property
    def steps(self) -> list[int]:
        return sorted({step for step, _ in self.folders})

    @property
    def damaged(self) -> list[str]:
        return [self.store.describe(name) for name in self.names if name.startswith(DAMAGED)]

    def at(self, step: int) -> Folder | None:
        """The folder of a step. If there is both a partial and a final one, that with a usable manifest."""
        folders = [folder for its_step, folder in self.folders if its_step == step]
        if len(folders) > 1:  # Sorting reads the manifests, which may be archived, so it is avoided otherwise.
            folders.sort(key=lambda folder: (bool(folder.problem), folder.is_unfinished))
        return folders[0] if folders else None

    def removable(self, up_to: int) -> list[tuple[int, Folder]]:
        """The folders up to a step, except symbolic links, which lead to files that the user keeps elsewhere."""
        return [(step, it) for step, it in self.folders if step <= up_to and not self.store.is_link(it.name)]

    def refuse_foreign(self) -> None:
        for _, folder in self.folders:
            # An archived folder matters only if the run resumes from it, and a saver may be removing another.
            with suppress(PermissionError, FileNotFoundError):
                if not folder.is_ours:
                    raise PlaitError(
                        f"{folder} was not written by Plait, and is left untouched. Use another --output-dir or "
                        "--checkpoint-dir; to go on from its weights, give it as --model."
                    )


def final_name(step: int) -> str:
    return f"checkpoint-{step}"


def working_name(store: Store, step: int) -> str:
    """The folder in which to write a step.

    Usually it is a hidden one that the commit renames. An object store cannot rename a folder, and no folder can be
    renamed onto one that retention left in place because it holds a user's files.
    """
    in_place = store.is_remote or UNFINISHED in store.files(final_name(step))
    return final_name(step) if in_place else f".checkpoint-{step}.partial"


def _subfolders(files: Iterable[str]) -> set[str]:
    return {file[:at] for file in files for at, letter in enumerate(file) if letter == "/"}
