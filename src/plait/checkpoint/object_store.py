"""S3, Google Cloud Storage and the like, through fsspec. An object appears whole, and is durable once it appears."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from plait.checkpoint.store import Sink, Store
from plait.errors import PlaitError

_PART_BYTES = 32 << 20  # S3 takes 10,000 parts to an object, so this allows a tensor of 312 GiB.
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class ObjectStore(Store):
    is_remote = True
    retry_waits: tuple[float, ...] = (1.0, 5.0, 20.0)  # On top of the client's own retries of each request.

    def __init__(self, url: str) -> None:
        self.location = url
        try:
            # Other ranks change the store all the time, so no listing may be remembered.
            self._fs, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            extra = _EXTRAS.get(url.partition("://")[0])
            remedy = f"run `pip install 'plait[{extra}]'`" if extra else "give a folder, or a URL that fsspec knows"
            raise PlaitError(f"cannot open {url} ({error}); {remedy}") from None
        self._root = root.rstrip("/")

    def folders(self) -> list[str]:
        with _as_os_error(), suppress(FileNotFoundError):
            found = (entry for entry in self._fs.ls(self._root, detail=True) if entry["type"] == "directory")
            return sorted(entry["name"].rstrip("/").rpartition("/")[2] for entry in found)
        return []

    def files(self, folder: str) -> dict[str, int]:
        top = self._path(folder) + "/"
        with _as_os_error():
            found = self._fs.find(top, detail=True)
        # Some servers keep an emptied folder, and list it as if it were an object.
        names = (name for name in found if name.startswith(top) and not name.endswith("/"))
        return {name.removeprefix(top): found[name]["size"] for name in names if found[name]["type"] == "file"}

    def read_into(self, path: str, offset: int, out: memoryview) -> int:
        if not out:  # HTTP has no empty range.
            return 0
        with _as_os_error():
            data = self._fs.cat_file(self._path(path), start=offset, end=offset + len(out))
            out[: len(data)] = data
        return len(data)

    def create(self, path: str) -> Sink:
        with _as_os_error():
            return _Upload(self._fs.open(self._path(path), "wb", block_size=_PART_BYTES))

    def remove(self, path: str) -> None:
        with _as_os_error(), suppress(FileNotFoundError):
            self._fs.rm_file(self._path(path))

    def rename(self, path: str, new_path: str) -> None:
        """Of one file: a copy on the server, then a removal."""
        with _as_os_error():
            self._fs.cp_file(self._path(path), self._path(new_path))
        self.remove(path)

    def make_folder(self, folder: str) -> bool:
        return False

    def remove_folder(self, folder: str) -> None:
        """A prefix goes with its last object."""

    def sync_folder(self, folder: str) -> None:
        """Each request is durable when it returns."""

    def _path(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root


class _Upload:
    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, data: memoryview) -> None:
        with _as_os_error():
            self._file.write(data)

    def finish(self) -> None:
        with _as_os_error():
            self._file.close()

    def abandon(self) -> None:
        with suppress(Exception):
            self._file.discard()
        with suppress(Exception):
            self._file.closed = True  # Or its destructor would complete the upload.


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Each client has errors of its own. Only "not found" says anything about what is stored."""
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:
        raise OSError(f"{type(error).__name__}: {error}") from error
