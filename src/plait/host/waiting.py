"""A long wait says what it is for, since a job that waits in silence looks hung."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from plait.errors import Notify

FIRST_NOTICE_SECONDS, _MOST_SECONDS_BETWEEN_NOTICES = 10.0, 120.0
# Set on SIGTERM, whose sender will not wait long. Waits that have another way out then take it sooner.
asked_to_stop = threading.Event()


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@contextmanager
def waiting_for(what: str, limit: float, notify: Notify = to_stderr) -> Iterator[None]:
    """While the block lasts, say so at growing intervals. The block itself gives up after `limit` seconds."""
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
