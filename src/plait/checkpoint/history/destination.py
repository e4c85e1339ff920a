"""Where a running job saves. It follows the run's folder if that is moved, and falls back to it if the store fails."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from plait.checkpoint.history.lineage import canonical
from plait.config.checkpoint import SaveSettings
from plait.errors import Notify, StoreError
from plait.host.waiting import asked_to_stop
from plait.parallel.group import Group
from plait.storage.opening import open_store
from plait.storage.store import LocalStore, Store


class OpenFolder:
    """A folder that is held open, so that it is found again after it has been renamed."""

    def __init__(self, folder: Path) -> None:
        self._path, self._first = folder, Path(os.path.realpath(folder))
        self._file = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)

    @property
    def path(self) -> Path:
        """Where it is now, or was last seen."""
        if not self._is_at(self._path):
            with suppress(OSError):
                if self._is_at(found := self._link.readlink()):
                    self._path = found
        return self._path

    @property
    def is_gone(self) -> bool:
        """It was deleted, or moved to another disk."""
        return not self._is_at(self._path) and not (self._is_at(self._link) and os.fstat(self._file).st_nlink)

    @property
    def steady_path(self) -> Path:
        """A path to it through /proc, which stays valid if the folder is renamed, even from another machine."""
        return self._link if not self.is_gone and self._is_at(self._link) else self._path

    def make_again(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        os.dup2(file := os.open(self._path, os.O_RDONLY | os.O_DIRECTORY), self._file, inheritable=False)
        os.close(file)

    def inner(self, location: str | None) -> Path | None:
        """A location's path within the folder, if it lay there when the folder was opened."""
        path = Path(canonical(location)) if location else self._first
        return path.relative_to(self._first) if path.is_relative_to(self._first) else None

    def close(self) -> None:
        if self._file >= 0:
            os.close(self._file)
            self._file = -1

    @property
    def _link(self) -> Path:
        return Path(f"/proc/self/fd/{self._file}")

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file), path.stat())
        except OSError:
            return False


class Destination:
    def __init__(self, settings: SaveSettings, run_folder: Path) -> None:
        self.folder, self._settings, self._given = OpenFolder(run_folder), settings, run_folder
        self._inner = self.folder.inner(settings.checkpoint_dir)
        self._failure: StoreError | None = None  # Once the job is stopping, the store gets no second try.

    @property
    def checkpoint_dir(self) -> str | None:
        """--checkpoint-dir, corrected if it lay in the run's folder and that has moved."""
        given = self._settings.checkpoint_dir
        return given and self.follow(given)

    def follow(self, location: str) -> str:
        """Where a location is now. One that lay in the run's folder has moved with it."""
        inner, folder = self.folder.inner(location), self.folder.path
        return str(folder / inner) if inner and folder != self._given else location

    def close(self) -> None:
        self.folder.close()

    def save(self, write: Callable[[Store, SaveSettings], None], peers: Group, notify: Notify) -> None:
        """Call `write` with the store to save in. A collective.

        If --checkpoint-dir fails, the step is saved in the run's folder instead, and the run stops with an error. A run
        that is stopping anyway gets a warning.
        """
        settings = self._settings
        if self.folder.is_gone:
            with suppress(OSError):  # The save will say what is wrong.
                self.folder.make_again()
        if self._inner:
            return self._save_inside(self._inner, write, settings)
        if (failure := self._failure) is None:
            try:
                store = open_store(settings.location(self._given), settings.save_timeout, notify)
                if not store.is_remote and not os.path.lexists(canonical(store.location)):
                    notify(
                        f"warning: {store.location} was moved or deleted. The job makes it again and saves there, "
                        "without its earlier checkpoints"
                    )
                return write(store, settings)
            except StoreError as error:
                failure = error
        try:
            self._save_inside(Path(), write, settings.model_copy(update={"save_total_limit": None}))
        except StoreError:
            raise failure from None
        outcome = f"{failure} Meanwhile the run has saved in {self.folder.path}, where the same command finds it."
        if not any(peers.gather_json(asked_to_stop.is_set())):
            raise StoreError(outcome)
        self._failure = failure
        notify(f"warning: {outcome}")

    def _save_inside(self, inner: Path, write: Callable[[Store, SaveSettings], None], settings: SaveSettings) -> None:
        steady = self.folder.steady_path
        store = LocalStore(steady / inner)
        store.location = str(self.folder.path / inner)
        try:
            write(store, settings)
        except StoreError as error:
            raise StoreError(str(error).replace(f"{steady}/", f"{self.folder.path}/")) from None
