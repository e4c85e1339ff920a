"""The cache: folders named by a digest of all that went into them, which appear whole or not at all."""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import xxhash

from plait.errors import PlaitError
from plait.host.waiting import to_stderr

# This is part of every digest. Raise it when the stored form changes, or the same tokens would give other samples.
FORMAT_VERSION = 3
_MANIFEST = "manifest.json"
_ABANDONED_SECONDS = 24 * 3600


def cache_root() -> Path:
    if folder := os.environ.get("PLAIT_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "plait"


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([FORMAT_VERSION, value], sort_keys=True).encode())


def digest_of_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
    except OSError as error:
        raise PlaitError(f"cannot read {path}: {error.strerror}") from None


def cached(kind: str, inputs: Any, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """Return the folder that `build` fills for these inputs, and its summary. It is built once, by one process."""
    folder = cache_root() / f"{kind}-{digest_of(inputs)}"
    summary = _summary_if_whole(folder)
    if summary is not None:
        return folder, summary
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _locked(folder.with_suffix(".lock")) as locked:
            _remove_leftovers(folder, locked)
            summary = _summary_if_whole(folder)
            return folder, _build_atomically(folder, build) if summary is None else summary
    except OSError as error:
        room = "make room there, or " if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        raise PlaitError(
            f"cannot write the token cache in {folder.parent}: {error.strerror or error}; "
            f"{room}set PLAIT_CACHE to another folder"
        ) from None


def mapped(path: Path, dtype: Any) -> np.ndarray:
    """A file as a read-only array. numpy cannot map an empty file."""
    try:
        return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
    except OSError as error:
        raise PlaitError(f"cannot open {path}: {error.strerror}; run the command again to rebuild the cache") from None


def _summary_if_whole(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
        return dict(manifest["summary"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Hold a lock, and yield whether the file system has locks. The system frees one when its holder dies."""
    with path.open("a") as file:
        held = True
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            to_stderr("waiting for another process that is preparing the same data")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:  # Lustre without its flock option, or NFS without its lock service.
            held = False
        yield held


def _remove_leftovers(folder: Path, locked: bool) -> None:
    """Remove the folders of killed builds. Without a lock, only their age tells them from builds under way."""
    for partial in folder.parent.glob(f"{folder.name}*.partial"):
        with suppress(OSError):
            written = max(path.stat().st_mtime for path in (partial, *partial.iterdir()))
            if time.time() - written > _ABANDONED_SECONDS or (locked and _host() in partial.name.split(".")):
                shutil.rmtree(partial)


def _host() -> str:
    """A tag for this machine, since some file systems lock only against processes of the same machine."""
    return xxhash.xxh32_hexdigest(os.uname().nodename.encode())


def _build_atomically(folder: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """This is safe without a lock: every process builds the same files, and the first to finish wins."""
    partial, damaged = (folder.with_suffix(f".{_host()}.{uuid4().hex}.partial") for _ in range(2))
    if folder.exists() and _summary_if_whole(folder) is None:
        with suppress(FileNotFoundError):
            folder.rename(damaged)
        shutil.rmtree(damaged, ignore_errors=True)
    partial.mkdir()
    try:
        summary = build(partial)
        files = [path for path in partial.rglob("*") if path.is_file()]
        sizes = {path.relative_to(partial).as_posix(): path.stat().st_size for path in files}
        (partial / _MANIFEST).write_text(json.dumps({"version": FORMAT_VERSION, "sizes": sizes, "summary": summary}))
        for path in [*files, partial / _MANIFEST]:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        try:
            partial.rename(folder)
        except OSError:
            if (theirs := _summary_if_whole(folder)) is None:
                raise
            return theirs
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return summary
