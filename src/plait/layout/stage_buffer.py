"""Where parameters lie in a rank's parameter buffer, and how that is cut into buckets and shards."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby

from plait.layout.degrees import Layout, ReduceGroup, overlap, shifted, split
from plait.layout.shard_map import Bucket, ParamRange, Piece, Placement, Shard, Unit
from plait.layout.specs import ParameterSpec

# Every parameter and every shard of a bucket starts on a multiple of this. Matmuls want aligned operands, and
# vectorised kernels then have no scalar tail, whose different rounding would let two replicas of a weight drift apart.
ALIGNMENT = 64
_MAX_BUCKETS = 1 << 14  # Roughly, in a chunk. A size meant as megabytes would otherwise make millions.


class StageBuffer:
    """The buffer of all ranks with one stage, tp index and ep index.

    The ep ranks hold different numbers of experts, but reduce the other buckets together. So no other bucket's size
    may depend on the experts held, nor may its place in the state, where the experts' shards come last.
    """

    def __init__(
        self,
        parameters: Sequence[ParameterSpec],
        layout: Layout,
        bucket_size: int,
        stage: int,
        tp_index: int,
        ep_index: int,
    ) -> None:
        self.placements: list[Placement] = []
        self.units: list[Unit] = []
        self.parameter_size = 0
        self._tp_index, self._ep, self._ep_index = tp_index, layout.ep, ep_index
        self._shards = layout.shards
        uses = {spec.name: [c for c in spec.chunks if c % layout.pp == stage] for spec in parameters}
        self._uses = uses  # The chunks of this stage that use each parameter.
        held = [spec for spec in parameters if uses[spec.name]]

        def section(spec: ParameterSpec) -> tuple[bool, int, int]:
            # A tied weight has buckets of its own, so that both stages cut it alike. It comes first where it is the
            # embedding and last where it is the head.
            chunk = uses[spec.name][0]
            return spec.frozen, chunk, 0 if len(spec.chunks) == 1 else -1 if chunk == spec.chunks[0] else 1

        for (frozen, chunk, _), specs in groupby(sorted(held, key=section), section):
            self._place_section(list(specs), chunk, frozen, bucket_size)
        self.buckets = [bucket for unit in self.units for bucket in unit.buckets]
        self.by_name = {placement.spec.name: placement for placement in self.placements}
        self._stops = [bucket.flat.stop for bucket in self.buckets]
        self._states: dict[Bucket, range] = {}  # Where a rank's shard of each bucket lies in a row of its state.
        self.state_ranges, self.frozen_ranges = self._place_shards(frozen=False), self._place_shards(frozen=True)

    def group_of(self, spec: ParameterSpec) -> ReduceGroup:
        return "expert" if spec.experts and self._ep > 1 else "data"

    def divide(self, flat: range) -> Iterator[tuple[int, range]]:
        """Divide a range among the shards: yield a shard, and its part."""
        for bucket in self._buckets_of(flat):
            common, cut = overlap(flat, bucket.flat), len(self._states[bucket])
            while common:
                shard, within = divmod(common.start - bucket.flat.start, cut)
                yield shard, common[: cut - within]
                common = common[cut - within :]

    def ranges(self, parameter: str, flat: range, shard: int) -> Iterator[ParamRange]:
        """One shard's parts of a range."""
        for bucket in self._buckets_of(flat):
            held = self.shard(bucket, shard)
            if part := overlap(flat, held.flat):
                yield ParamRange(parameter, part, shifted(part, held.state.start - held.flat.start))

    def shard(self, bucket: Bucket, number: int) -> Shard:
        state = self._states[bucket]
        return Shard(bucket.flat[number * len(state) : (number + 1) * len(state)], state)

    def _buckets_of(self, flat: range) -> list[Bucket]:
        return self.buckets[bisect_right(self._stops, flat.start) : bisect_left(self._stops, flat.stop) + 1]

    def _place_section(self, specs: list[ParameterSpec], chunk: int, frozen: bool, bucket_size: int) -> None:
        """Neighbouring layers share a bucket while they fit, so that small ones do not cost a collective each.

        A layer that is too large for one bucket is cut into equal ones, which it has to itself.
        """
        totals = {group: sum(self._size(it) for it in specs if self.group_of(it) == group) for group in self._shards}
        # A layer's experts come last, so that they do not divide its other parameters between two units.
        specs = [it for _, layer in groupby(specs, lambda spec: spec.layer) for it in sorted(layer, key=self.group_of)]
        for group, of_group in groupby(specs, self.group_of):
            start, step = self.parameter_size, self._multiple(group)
            limit = step * max(1, bucket_size // step, math.ceil(totals[group] / (step * _MAX_BUCKETS)))
            for layer in (list(layer) for _, layer in groupby(of_group, lambda spec: spec.layer)):
                if self.parameter_size - start + sum(map(self._size, layer)) > limit:
                    start = self._close_unit(start, chunk, group, frozen, limit)
                for spec in layer:
                    self._place(spec, 0 if frozen else len(self._uses[spec.name]))
            self._close_unit(start, chunk, group, frozen, limit)

    def _close_unit(self, start: int, chunk: int, group: ReduceGroup, frozen: bool, limit: int) -> int:
        """Pad what was placed since `start` so that it shards evenly, and cut it into buckets. Returns their end."""
        step = self._multiple(group)
        steps = math.ceil((self.parameter_size - start) / step)
        if flat := range(start, start + steps * step):
            parts = split(steps, math.ceil(len(flat) / limit))
            buckets = tuple(Bucket(flat[part.start * step : part.stop * step], chunk, group) for part in parts)
            self.units.append(Unit(flat, buckets, chunk, group, frozen))
        self.parameter_size = flat.stop
        return flat.stop

    def _place_shards(self, *, frozen: bool) -> dict[ReduceGroup, range]:
        """Lay a rank's shards back to back. Returns where those of each group lie."""
        ranges, size = {}, 0
        for group, shards in self._shards.items():
            start = size
            for bucket in (
                it for unit in self.units for it in unit.buckets if (unit.group, unit.frozen) == (group, frozen)
            ):
                self._states[bucket] = shifted(range(len(bucket.flat) // shards), size)
                size = self._states[bucket].stop
            ranges[group] = range(start, size)
        return ranges

    def _multiple(self, group: ReduceGroup) -> int:
        """A bucket's size is a multiple of this."""
        return ALIGNMENT * self._shards[group]

    def _experts(self, spec: ParameterSpec) -> range | None:
        return split(spec.experts, self._ep)[self._ep_index] if spec.experts else None

    def _size(self, spec: ParameterSpec) -> int:
        return aligned(math.prod(spec.local_shape(self._tp_index, self._experts(spec))))

    def _place(self, spec: ParameterSpec, uses: int) -> None:
        start = stop = self.parameter_size
        pieces, tp_index, experts = [], self._tp_index, self._experts(spec)
        for tensor in spec.whole_tensors(experts):
            pieces.append(Piece(tensor, tp_index, range(stop, stop + math.prod(tensor.local_shape(tp_index)))))
            stop = pieces[-1].flat.stop
        shape = spec.local_shape(tp_index, experts)
        self.placements.append(Placement(spec, shape, range(start, stop), tuple(pieces), uses))
        self.parameter_size = aligned(stop)


def aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
