"""One order of collectives for ranks whose passes may differ.

Plait's decoder uses its weights in the same order on all ranks. A class of transformers need not: a rank may run more
passes than its peers, drop a layer, or leave an expert unused. So before each collective the hosts tell each other
which one they need, and all run every one that was named. None of this waits for a device.
"""

from collections.abc import Callable, Sequence
from typing import Literal, get_args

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
        # For each kind, what runs a collective that only other ranks need.
        self.for_peers: dict[Kind, Callable[[Unit], None]] = {}
        self._hosts = hosts
        self._collectives: list[tuple[Kind, Unit]] = [(kind, unit) for kind in get_args(Kind) for unit in units]
        self._numbers = {collective: number for number, collective in enumerate(self._collectives)}

    def run(self, kind: Kind, unit: Unit, start: Callable[[], list[Wait]]) -> list[Wait]:
        if not self.enabled:
            return start()
        mine, waits = self._numbers[kind, unit], None
        while waits is None:
            for number in self._next_round(mine):
                if number == mine:
                    waits = start()
                else:
                    self._take_part(number)
        return waits

    def finish(self) -> None:
        """Serve the others until all have come here. Call it before any other collective."""
        while self.enabled and (numbers := self._next_round(_NOTHING)):
            for number in numbers:
                self._take_part(number)

    def _next_round(self, mine: int) -> list[int]:
        """Reductions wait until no rank needs a gather.

        So which of them meet, and with that the rounding of the sums, does not depend on what was gathered ahead.
        """
        named = sorted(set(self._hosts.concatenate(torch.tensor([mine])).tolist()) - {_NOTHING})
        return [number for number in named if self._collectives[number][0] == "gather"] or named

    def _take_part(self, number: int) -> None:
        kind, unit = self._collectives[number]
        self.for_peers[kind](unit)
