"""S3, Google Cloud Storage and the like, through fsspec. An object appears whole, and is durable once it appears."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any

import fsspec

from plait.errors import Notify, PlaitError
from plait.host.waiting import asked_to_stop, in_daemon_thread, waiting_for
from plait.storage.store import Sink, Store

_PART_BYTES = 32 << 20  # S3 takes 10,000 parts to an object, so this allows a tensor of 312 GiB.
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_TIMEOUT_WHEN_STOPPING = 15.0
_OUTAGE_GAP_SECONDS = 30.0  # Failures this close together are one outage. It is longer than any wait for a retry.


class ObjectStore(Store):
    is_remote = True
    retry_waits: tuple[float, ...] = (1.0, 5.0, 20.0)  # On top of the client's own retries of each request.

    def __init__(self, url: str, timeout: float, notify: Notify) -> None:
        self.location, self._timeout, self._notify = url, timeout, notify
        self._outage: tuple[float, float] | None = None  # When its first request began, and when its last failed.
        try:
            # Other ranks change the store all the time, so no listing may be remembered.
            self._fs, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
        except ImportError as error:
            package = _PACKAGES.get(url.partition("://")[0])
            cause = f"it needs a package that is not installed; run `pip install {package}`" if package else error
            raise PlaitError(f"cannot open {url}: {cause}") from None
        except ValueError as error:
            raise PlaitError(f"cannot open {url} ({error}); give a folder, or a URL that fsspec knows") from None
        self._root = root.rstrip("/")

    def folders(self) -> list[str]:
        with suppress(FileNotFoundError):
            entries = self._request("", self._fs.ls, self._root, detail=True)
            found = (entry for entry in entries if entry["type"] == "directory")
            return sorted(entry["name"].rstrip("/").rpartition("/")[2] for entry in found)
        return []

    def files(self, folder: str) -> dict[str, int]:
        top = self._path(folder) + "/"
        found = self._request(folder, self._fs.find, top, detail=True)
        # Some servers keep an emptied folder, and list it as if it were an object.
        names = (name for name in found if name.startswith(top) and not name.endswith("/"))
        return {name.removeprefix(top): found[name]["size"] for name in names if found[name]["type"] == "file"}

    def read_into(self, path: str, offset: int, out: memoryview) -> int:
        if not out:  # HTTP has no empty range.
            return 0
        data = self._request(path, self._fs.cat_file, self._path(path), start=offset, end=offset + len(out))
        if len(data) > len(out):
            raise OSError(f"{self.describe(path)}: the store sent more than the range that was asked for")
        out[: len(data)] = data
        return len(data)

    def create(self, path: str) -> Sink:
        request = partial(self._request, path)
        return _Upload(request(self._fs.open, self._path(path), "wb", block_size=_PART_BYTES), request)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._request(path, self._fs.rm_file, self._path(path))

    def rename(self, path: str, new_path: str) -> None:
        """Only a file can be renamed, by a copy and a removal."""
        self.link(path, new_path)
        self.remove(path)

    def link(self, path: str, new_path: str) -> None:
        """A copy on the server."""
        self._request(path, self._fs.cp_file, self._path(path), self._path(new_path))

    def make_folder(self, folder: str) -> bool:
        return False

    def remove_folder(self, folder: str) -> None:
        """A folder is only a prefix, which disappears with its last object."""

    def sync_folder(self, folder: str) -> None:
        """Each request is durable when it returns."""

    def _path(self, path: str) -> str:
        return f"{self._root}/{path}" if path else self._root

    def _request(self, path: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call the client. Requests that fail in a row share one deadline, so that retries cannot multiply the wait."""
        name, now, outage = self.describe(path), time.monotonic(), self._outage
        since = outage[0] if outage and now - outage[1] < _OUTAGE_GAP_SECONDS else now
        self._check_deadline(name, since)
        answer = in_daemon_thread("plait-store", partial(call, *arguments, **options))
        with waiting_for(f"an answer about {name}", since + self._timeout - now, self._notify):
            while not wait([answer], 0.25).done:
                try:
                    self._check_deadline(name, since)
                except TimeoutError:
                    self._outage = since, time.monotonic()
                    raise
        error = answer.exception()
        answered = error is None or isinstance(error, FileNotFoundError | PermissionError)
        self._outage = None if answered else (since, time.monotonic())
        if error:
            raise _as_os_error(error, name) from error
        return answer.result()

    def _check_deadline(self, name: str, since: float) -> None:
        waited = time.monotonic() - since
        if waited >= self._timeout:
            raise TimeoutError(f"{name}: no answer in {self._timeout:g} s (see --save-timeout)")
        if waited >= _TIMEOUT_WHEN_STOPPING and asked_to_stop.is_set():
            raise TimeoutError(f"{name}: no answer in {_TIMEOUT_WHEN_STOPPING:g} s, and the job was asked to stop")


class _Upload:
    def __init__(self, file: Any, request: Callable[..., Any]) -> None:
        self._file, self._request = file, request

    def write(self, data: memoryview) -> None:
        """Write exactly a part at a time. fsspec sends all that it has buffered, and R2 takes only equal parts."""
        while len(data) >= (room := _PART_BYTES - self._file.tell() % _PART_BYTES):
            self._request(self._file.write, data[:room])
            data = data[room:]
        self._file.write(data)

    def finish(self) -> None:
        self._request(self._file.close)

    def abandon(self) -> None:
        with suppress(OSError):
            self._request(self._file.discard)
        with suppress(Exception):
            self._file.closed = True  # Or its destructor would complete the upload.


def _as_os_error(error: BaseException, name: str) -> OSError:
    """Each client has errors of its own. Only "not found" says anything about what is stored."""
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"{name}: {error}")
    if any(code in f"{error} {error.__cause__}" for code in ("InvalidObjectState", "BlobArchived")):
        return PermissionError(f"{name} is archived, in Glacier or the like, and has to be restored before it is read")
    kind = PermissionError if isinstance(error, PermissionError) else OSError
    return kind(f"{name}: {type(error).__name__}: {error}")
