"""One order of collectives for ranks whose passes may differ.

Plait's decoder uses its weights in the same order on all ranks. A class of transformers need not: a rank may run more
passes than its peers, drop a layer, or leave an expert unused. So before each collective the hosts tell each other
which one they need, and all run every one that was named. None of this waits for a device.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import torch

from plait.layout.shard_map import Unit
from plait.parallel.comm_stream import Wait
from plait.parallel.group import Group

Kind = Literal["reduce", "gather"]
_NOTHING = -1


class Lockstep:
    """Until it is `enabled`, each collective just starts."""

    def __init__(self, hosts: Group, units: Sequence[Unit]) -> None:
        self.enabled = False
        self._hosts, self._units = hosts, units
        self._numbers: dict[tuple[Kind, Unit], int] = {}
        self._helpers: list[tuple[Callable[[Unit], None], Unit]] = []  # By number.

    def register(self, kind: Kind, take_part: Callable[[Unit], None]) -> None:
        """`take_part` runs a collective of that kind which only other ranks need."""
        for unit in self._units:
            self._numbers[kind, unit] = len(self._helpers)
            self._helpers.append((take_part, unit))

    def run(self, kind: Kind, unit: Unit, start: Callable[[], list[Wait]]) -> list[Wait]:
        if not self.enabled:
            return start()
        mine, waits = self._numbers[kind, unit], []
        for number in self._named(mine):
            if number == mine:
                waits = start()
            else:
                self._take_part(number)
        return waits

    def finish(self) -> None:
        """Serve the others until all have come here. Call it before any other collective."""
        while self.enabled and (numbers := self._named(_NOTHING)):
            for number in numbers:
                self._take_part(number)

    def _named(self, mine: int) -> list[int]:
        return sorted(set(self._hosts.concatenate(torch.tensor([mine])).tolist()) - {_NOTHING})

    def _take_part(self, number: int) -> None:
        take_part, unit = self._helpers[number]
        take_part(unit)
