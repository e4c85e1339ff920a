"""A run's folder belongs to one model, and to one job at a time."""

import errno
import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plait.errors import PlaitError
from plait.train.job import ModelIdentity
from plait.train.metrics import METRICS_FILE

_RUN_FILE = "run.json"


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder and keep other jobs out. The system drops the lock however this process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise PlaitError(f"cannot write to {folder}: {error.strerror}; choose another --output-dir") from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # Any other error means a file system without locks.
                raise PlaitError(
                    f"another job is running in {folder}; stop it, or choose another --output-dir"
                ) from None
        yield
    finally:
        os.close(lock)


def has_steps(folder: Path) -> bool:
    metrics = folder / METRICS_FILE
    return metrics.is_file() and metrics.stat().st_size > 0


def recorded_model(folder: Path) -> ModelIdentity | None:
    """The model that has trained in this folder, if any has."""
    if not has_steps(folder):
        return None
    try:
        return ModelIdentity.model_validate(json.loads((folder / _RUN_FILE).read_bytes())["model"])
    except (OSError, ValueError, KeyError, TypeError):
        raise PlaitError(
            f"{folder} holds a {METRICS_FILE} but no readable {_RUN_FILE}, so it is another program's run; "
            "choose another --output-dir"
        ) from None


def record_model(folder: Path, model: ModelIdentity) -> None:
    draft = folder / f".{_RUN_FILE}.tmp"
    try:
        with draft.open("w") as file:
            json.dump({"format": 1, "model": model.model_dump()}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / _RUN_FILE)
    except OSError as error:
        raise PlaitError(f"cannot write to {folder}: {error.strerror}; choose another --output-dir") from None
