"""Packing documents into sequences without splitting any."""

from collections import deque
from collections.abc import Iterable, Iterator

CountedRun = tuple[int, ...]  # Where a run of tokens has its ids and its labels, its length, and its count of targets.

_LOOK_AHEAD = 512  # How many more documents than would fill a sequence are tried for it.
_SEARCHED_TOKENS = 8192  # Above this much room, documents go in as they come: the search costs room x documents.


def pack(runs: Iterable[CountedRun], seq_len: int) -> Iterator[list[CountedRun]]:
    """Each sequence starts with the document that has waited longest, and is filled from those that come soon after."""
    source = iter(runs)
    waiting: deque[CountedRun] = deque()

    def candidates() -> Iterator[CountedRun]:
        while run := waiting.popleft() if waiting else next(source, None):
            yield run

    for first in (queue := candidates()):
        sequence, room = [first], seq_len - first[2]
        while room > _SEARCHED_TOKENS and (run := next(queue, None)):
            if room - run[2] < _SEARCHED_TOKENS:
                waiting.appendleft(run)
                break
            sequence.append(run)
            room -= run[2]
        chosen, passed_over = _best_fill(candidates(), room)
        waiting.extendleft(reversed(passed_over))
        yield sequence + chosen


def _best_fill(candidates: Iterator[CountedRun], room: int) -> tuple[list[CountedRun], list[CountedRun]]:
    """The fullest choice among the fewest candidates that can fill `room`, and the candidates that it leaves.

    This is subset sum: bit n of `totals[k]` says that some of the first k candidates have n tokens in all.
    """
    seen: list[CountedRun] = []
    totals, within_room = [1], (2 << room) - 1
    tokens = surplus = 0
    while not totals[-1] >> room and surplus < _LOOK_AHEAD and (run := next(candidates, None)):
        seen.append(run)
        totals.append((totals[-1] | totals[-1] << run[2]) & within_room)
        tokens += run[2]
        surplus += tokens > room
    remaining = totals.pop().bit_length() - 1
    chosen, passed_over = [], []
    for run, without in zip(reversed(seen), reversed(totals), strict=True):
        if without >> remaining & 1:
            passed_over.append(run)
        else:
            chosen.append(run)
            remaining -= run[2]
    return chosen[::-1], passed_over[::-1]
