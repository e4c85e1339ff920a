"""Progress through the data files, on stderr: a bar on a terminal, and a line now and then in a log."""

import io
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress

from plait.host.waiting import to_stderr

_SECONDS_BETWEEN_LINES = 10

OpenFile = Callable[[Path], io.BufferedReader]


@contextmanager
def showing_progress(title: str, total_bytes: int) -> Iterator[OpenFile]:
    """Yields a function that opens a file. Every byte read from such a file counts as progress."""
    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=total_bytes)
            yield _counting(lambda count: bar.advance(task, count))
        return
    done, last_line = 0, time.monotonic()

    def advance(count: int, is_last: bool = False) -> None:
        nonlocal done, last_line
        done = min(done + count, total_bytes)
        if is_last or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            to_stderr(f"{title}: {decimal(done)} of {decimal(total_bytes)}")

    yield _counting(advance)
    advance(0, is_last=True)


def _counting(advance: Callable[[int], None]) -> OpenFile:
    class Counted(io.FileIO):
        def readinto(self, buffer: Any) -> int:
            count = super().readinto(buffer) or 0
            advance(count)
            return count

    return lambda path: io.BufferedReader(Counted(path), 1 << 18)
