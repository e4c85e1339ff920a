"""Keeping a folder to one job where the file system has no locks: the holder keeps changing a file there.

Only change is looked for, never a time, so the machines' clocks need not agree.
"""

import itertools
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from plait.checkpoint.history.destination import OpenFolder

_LEASE_FILE = ".heartbeat"
BEAT_SECONDS = 1.0
_MISSED_BEATS = 10  # After which the holder is taken for dead.


@contextmanager
def leased(folder: Path) -> Iterator[bool]:
    """Yields False if another job holds the folder."""
    path, holder = folder / _LEASE_FILE, secrets.token_hex(8)
    if _is_held(path):
        yield False
        return
    path.write_text(f"{holder} 0")
    time.sleep(BEAT_SECONDS / 4)  # Of two jobs that start at once, the later to write wins.
    if not _read(path).startswith(holder):
        yield False
        return
    ended, held = threading.Event(), OpenFolder(folder)

    def beat() -> None:
        for number in itertools.count(1):
            if ended.wait(BEAT_SECONDS):
                return
            # Opened anew each time, since a network file system shows others a change only once the file is closed.
            with suppress(OSError), open(os.open(held.steady_path / _LEASE_FILE, os.O_WRONLY), "w") as file:
                file.write(f"{holder} {number}")

    (heart := threading.Thread(target=beat, name="plait-lease", daemon=True)).start()
    try:
        yield True
    finally:
        ended.set()
        heart.join()
        with suppress(OSError):
            (held.steady_path / _LEASE_FILE).unlink()
        held.close()


def _is_held(path: Path) -> bool:
    first = _read(path)
    for _ in range(4 * _MISSED_BEATS if first else 0):
        time.sleep(BEAT_SECONDS / 4)
        if (now := _read(path)) != first:
            return bool(now)
    return False


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except FileNotFoundError:
        return ""
