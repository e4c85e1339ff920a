"""From a location, as the user gives it, to its store."""

from pathlib import Path

from plait.errors import Notify
from plait.host.waiting import to_stderr
from plait.storage.store import LocalStore, Store

DEFAULT_TIMEOUT = 3600.0


def open_store(location: str | Path, timeout: float = DEFAULT_TIMEOUT, notify: Notify = to_stderr) -> Store:
    """A local folder, or an fsspec URL, whose server may go `timeout` seconds without an answer."""
    text = str(location).removeprefix("file://")
    if "://" not in text:
        return LocalStore(Path(text).expanduser())
    from plait.storage.object_store import ObjectStore

    return ObjectStore(text, timeout, notify)
