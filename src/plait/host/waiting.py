"""Long waits. Each says what it is for, since a job that waits in silence looks hung."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeVar

from plait.errors import Notify

T = TypeVar("T")
FIRST_NOTICE_SECONDS, _MOST_SECONDS_BETWEEN_NOTICES = 10.0, 120.0
# Set on SIGTERM. The job may soon be killed, so timeouts become shorter and retries stop.
asked_to_stop = threading.Event()


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def waiting_for(what: str, limit: float, notify: Notify = to_stderr) -> Iterator[None]:
    """While the block runs, say so at growing intervals. It is for the block itself to give up after `limit`."""
    began, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        pause = min(FIRST_NOTICE_SECONDS, limit / 2)
        while not ended.wait(pause) and (waited := time.monotonic() - began) < limit:
            with suppress(OSError, ValueError):  # The terminal may be closed.
                notify(f"waiting for {what}: {waited:.0f} s so far, of at most {limit:.0f}")
            pause = min(2 * pause, _MOST_SECONDS_BETWEEN_NOTICES)

    threading.Thread(target=remind, name="plait-waiting", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def in_daemon_thread(name: str, call: Callable[[], T]) -> Future[T]:
    """For a call that may never return. An executor's thread would then keep the process from ending."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future
