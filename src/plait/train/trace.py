"""trace.json: every rank's actions and collectives in Chrome's trace format."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from plait.layout.degrees import AXES, Layout
from plait.parallel.group import Group
from plait.parallel.timeline import Event

COLLECTIVES = ("reduce", "gather")


class Trace:
    def __init__(self, steps: range) -> None:
        self.steps = steps
        self._events: list[Event] = []

    def add(self, events: Iterable[Event]) -> None:
        self._events += (event for event in events if event.args["step"] in self.steps)

    def write(self, path: Path, layout: Layout, peers: Group) -> None:
        """A collective; rank 0 writes."""
        ranks = [[Event(*event) for event in events] for events in peers.gather_json(self._events)]
        self.steps = range(0)
        if peers.index == 0:
            origin = min((event.start for events in ranks for event in events), default=0)
            rows = [row for rank, events in enumerate(ranks) for row in _rows(rank, events, layout, origin)]
            path.write_text(json.dumps({"traceEvents": rows, "displayTimeUnit": "ms"}))


def _rows(rank: int, events: list[Event], layout: Layout, origin: float) -> Iterator[dict[str, Any]]:
    place = "".join(f", {axis} {layout.index(rank, axis)}" for axis in AXES if layout.size(axis) > 1)
    yield {"ph": "M", "name": "process_name", "pid": rank, "tid": 0, "args": {"name": f"rank {rank}{place}"}}
    # Viewers drop events that overlap on one track, and collectives do while they queue.
    free_from: list[float] = []
    for name, start, seconds, args in sorted(events, key=lambda event: event.start):
        track = 0
        if name in COLLECTIVES:
            track = 1 + next((n for n, time in enumerate(free_from) if time <= start), len(free_from))
            free_from[track - 1 : track] = [start + seconds]
        times = {"ts": (start - origin) * 1e6, "dur": seconds * 1e6}
        yield {"ph": "X", "name": name, "pid": rank, "tid": track, "args": args} | times
    for track in range(len(free_from) + 1):
        title = "collectives" if track else "compute"
        yield {"ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": {"name": title}}
