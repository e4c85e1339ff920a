"""Progress through some files, on stderr: a bar on a terminal, and a line now and then in a log."""

import io
import sys
import time
from pathlib import Path
from typing import Any, Self

import rich.console
import rich.progress
from rich.filesize import decimal

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, title: str, total_bytes: int) -> None:
        self._title, self._total, self._done = title, total_bytes, 0
        self._last_line = time.monotonic()
        self._bar = None
        if sys.stderr.isatty():
            console = rich.console.Console(stderr=True)
            self._bar = rich.progress.Progress(console=console, transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(title, total=total_bytes)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        elif failure is None:
            self._print_line()

    def open(self, path: Path) -> io.BufferedReader:
        """Open a file whose reading counts as progress."""
        advance = self._advance

        class Counted(io.FileIO):
            def readinto(self, buffer: Any) -> int:
                count = super().readinto(buffer) or 0
                advance(count)
                return count

        return io.BufferedReader(Counted(path), 1 << 18)

    def _advance(self, count: int) -> None:
        self._done = min(self._done + count, self._total)
        if self._bar:
            self._bar.update(self._task, completed=self._done)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._print_line()

    def _print_line(self) -> None:
        self._last_line = time.monotonic()
        print(f"{self._title}: {decimal(self._done)} of {decimal(self._total)}", file=sys.stderr, flush=True)
