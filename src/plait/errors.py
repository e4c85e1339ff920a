"""The errors that users see."""

from collections.abc import Callable

Notify = Callable[[str], None]  # Tells the user of something that is no reason to stop.


class PlaitError(Exception):
    """A fault that the user can mend. Its message gives the cause and the remedy, and needs no traceback."""


class ProcessFailed(PlaitError):
    """One of the job's processes crashed, died or froze. That may not happen again, so a restart is worth trying."""


def first_line(error: BaseException) -> str:
    """As much of an error as a message tells."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
