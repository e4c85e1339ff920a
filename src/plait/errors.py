"""The errors that users see."""

from collections.abc import Callable
from typing import Literal, Self

Notify = Callable[[str], None]  # Tells the user of something that is no reason to stop.


class Fallback(str):
    """A notice that the run takes a slower way. Its event records the cause, which `plait verify` reads."""

    cause: str

    def __new__(cls, cause: Literal["self_check", "snapshot_check", "saver"], text: str) -> Self:
        notice = super().__new__(cls, text)
        notice.cause = cause
        return notice


class PlaitError(Exception):
    """A fault that the user can fix. Its message gives the cause and the remedy, and needs no traceback."""


class ProcessFailed(PlaitError):
    """One of the job's processes crashed, died or froze. That may not happen again, so a restart is worth trying."""


class Damage(PlaitError):
    """A checkpoint's stored bytes are wrong or gone. A resume may fall back to an older checkpoint."""


class StoreError(PlaitError):
    """A disk or an object store failed a request. The checkpoint may well be whole, so a resume does not fall back."""


def first_line(error: BaseException) -> str:
    """As much of an error as a message tells."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
