"""ZeRO stage 3: a rank keeps only its shard of the weights too.

Reading a weight gathers its unit into a reused buffer, and starts to gather the unit that will be read next into a
second one. What comes next is learnt: a pass is expected to read what the last pass of its kind did.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice

from torch import Tensor

from plait.layout.shard_map import Bucket, Unit, reused_buffer_sizes
from plait.parallel.comm_stream import Wait
from plait.parallel.mesh import Mesh
from plait.parallel.timeline import Timeline
from plait.state.buffers import FlatBuffers
from plait.state.reducer import ChunkPass, Weight
from plait.state.stage2 import Stage2Reducer
from plait.state.unit_buffers import BufferPair, UnitBuffer, bucket_in


class Stage3Reducer(Stage2Reducer):
    def __init__(self, buffers: FlatBuffers, mesh: Mesh, timeline: Timeline, *, enabled: bool = True) -> None:
        super().__init__(buffers, mesh, timeline, enabled=enabled)
        self.lockstep.for_peers["gather"] = self._gather_for_peers
        self._series = {
            kind: _Series(BufferPair(size, buffers.parameters.dtype, mesh.device))
            for kind, size in reused_buffer_sizes(buffers.map.units).items()
        }

    def begin_pass(self, passes: Sequence[ChunkPass]) -> None:
        super().begin_pass(passes)
        for series in self._series.values():
            series.begin_pass(passes)
            self._prefetch(series)

    def value_of(self, weight: Weight) -> Tensor:
        if (unit := weight.unit) is None:
            return self.buffers.parameters.new_empty(weight.shape)
        return weight.view_in(self.gathered(unit), unit.flat.start)

    def gathered(self, unit: Unit) -> Tensor:
        """The buffer that holds the unit's weights, from its start on."""
        series = self._series[unit.group, unit.frozen]
        pair = series.pair
        if pair.current.unit is not unit:
            self._fill(pair.other, unit)
            pair.swap()
        if series.note_read(unit):
            self._prefetch(series)
        pair.current.wait()
        return pair.current.memory

    def unit_behind(self, tensor: Tensor) -> Unit | None:
        """The unit of which `tensor` is a view, if it is one."""
        buffers = (buffer for series in self._series.values() for buffer in series.pair)
        return next((buffer.unit for buffer in buffers if buffer.backs(tensor)), None)

    def start_gathers(self) -> None:
        """The update has made what was gathered stale. Gathering starts again with the next pass."""
        for series in self._series.values():
            for buffer in series.pair:
                buffer.unit = None

    def await_gathers(self, through: int | None = None) -> None:
        for series in self._series.values():
            series.pair.await_all()

    def _prefetch(self, series: "_Series") -> None:
        if self.enabled and (unit := series.next_unit()):
            self._fill(series.pair.other, unit)

    def _fill(self, buffer: UnitBuffer, unit: Unit) -> None:
        """The communication stream lets all computation that is queued so far finish reading the buffer first."""
        if buffer.unit is not unit:
            buffer.take_back()
            buffer.unit = unit
            buffer.pending = self.lockstep.run("gather", unit, partial(self._gather, unit, buffer.memory))

    def _gather(self, unit: Unit, memory: Tensor) -> list[Wait]:
        group, shard_of = self._groups[unit.group][0], self.buffers.frozen_of if unit.frozen else self.buffers.weight_of

        def gather(bucket: Bucket, memory: Tensor) -> None:
            whole = bucket_in(memory, unit, bucket)
            group.cut(whole).copy_(shard_of(self.buffers.map.shards[bucket]))
            group.all_gather(whole)

        return [self._start("gather", bucket, partial(gather, bucket), memory) for bucket in unit.buckets]

    def _gather_for_peers(self, unit: Unit) -> None:
        unread = self.buffers.parameters.new_empty(len(unit.flat))
        for wait in self._gather(unit, unread):
            wait()


class _Series:
    """The units that take turns in one pair of buffers, and the order in which they are expected."""

    def __init__(self, pair: BufferPair) -> None:
        self.pair = pair
        self._history: dict[ChunkPass, list[Unit]] = {}  # What the last pass of each kind read.
        self._read: list[Unit] = []  # By this pass.
        self._expected: deque[Unit] = deque()  # In the rest of this pass, and in the next one that reads any.

    def begin_pass(self, passes: Sequence[ChunkPass]) -> None:
        reads = filter(None, map(self._history.get, passes))
        self._expected = deque(unit for units in islice(reads, 2) for unit in units)
        self._read = self._history[passes[0]] = []

    def note_read(self, unit: Unit) -> bool:
        """Returns whether the pass has just come to that unit."""
        if self._read and self._read[-1] is unit:
            return False
        self._read.append(unit)
        if unit in self._expected:
            while self._expected.popleft() is not unit:
                pass
        return True

    def next_unit(self) -> Unit | None:
        return next((unit for unit in self._expected if unit is not self.pair.current.unit), None)
