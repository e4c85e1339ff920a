"""How a saver's failure is told."""

from plait.errors import ProcessFailed


class SaverFailed(ProcessFailed):
    def __init__(self, rank: int, what: str) -> None:
        super().__init__(f"the saver of rank {rank} {what}; the same command resumes from the newest whole step")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
