"""A trainer's view of its rank's slots: what each holds, and which the next snapshot takes."""

import time
from collections.abc import Mapping
from contextlib import suppress

from plait.snapshot.shm_directory import Origin, ShmDirectory
from plait.snapshot.slots import MOST_SLOTS, Label, Slots

_REMOVAL_SECONDS = 0.5  # For whatever is clearing /dev/shm to finish.


class Ring:
    def __init__(self, area: ShmDirectory, slots: Slots) -> None:
        self._area, self.slots = area, slots
        self.order: list[int] = []  # From the newest snapshot's slot to the oldest's.
        self.writing: int | None = None  # The slot of the last write, which may still be in flight.
        self._labels: dict[int, Label] = {}
        self._model_files: Mapping[str, bytes] = {}

    @property
    def newest(self) -> Label | None:
        return self._labels.get(self.order[0]) if self.order else None

    def start_from(self, slot: int, label: Label) -> None:
        self.order, self._labels = [slot], {slot: label}
        self.slots.hold(self.order, create=False)

    def set_up(self, count: int, origin: Origin, model_files: Mapping[str, bytes]) -> None:
        self.order = [*self.order, *(slot for slot in range(MOST_SLOTS) if slot not in self.order)][:count]
        self._model_files = model_files
        self._area.hold()
        self.slots.set_up(origin, model_files)
        self.slots.hold(self.order, create=True)
        if not self.slots.is_intact():  # The slot that the job resumed from has been removed since.
            self.rebuild(origin)

    def take(self, label: Label, write: bool) -> int:
        """The slot for a new snapshot. With a write due, the last one has ended. A lone slot is used only then."""
        slot = next(slot for slot in reversed(self.order) if write or slot != self.writing)
        self.order.insert(0, self.order.pop(self.order.index(slot)))
        self._labels[slot] = label
        self.writing = slot if write else self.writing
        return slot

    def last_before(self, step: int) -> tuple[int, Label] | None:
        """The newest snapshot from before `step`, or failing that, that step's own."""
        found = [(slot, label) for slot, label in self._labels.items() if label.step <= step]
        return max(found, key=lambda it: (it[1].step < step, it[1].step), default=None)

    def rebuild(self, origin: Origin) -> None:
        """Make the files again after they were removed. Call between two copies."""
        time.sleep(_REMOVAL_SECONDS)
        self._area.hold()
        self.slots = self.slots.rebuild(origin, self._model_files, self.order, self._labels)

    def describe(self, origin: Origin) -> None:
        with suppress(FileNotFoundError):
            self.slots.set_up(origin, {})
