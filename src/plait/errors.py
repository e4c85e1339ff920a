"""The error that users see."""


class PlaitError(Exception):
    """A fault that the user can mend. Its message gives the cause and the remedy, and needs no traceback."""
