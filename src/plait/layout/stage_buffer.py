"""Where parameters lie in a rank's parameter buffer, and how that is cut into buckets and shards."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby

from plait.layout.degrees import Layout, ReduceGroup, overlap, shifted, split
from plait.layout.shard_map import Bucket, ParamRange, Piece, Placement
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
        self.buckets: list[Bucket] = []
        self.parameter_size = 0
        self._tp_index, self._ep, self._ep_index = tp_index, layout.ep, ep_index
        self._shards = layout.shards
        uses = {spec.name: [c for c in spec.chunks if c % layout.pp == stage] for spec in parameters}
        self._uses = uses  # The chunks of this stage that use each parameter.
        held = [spec for spec in parameters if uses[spec.name]]

        def section(spec: ParameterSpec) -> tuple[int, int]:
            # A tied weight has buckets of its own, so that both stages cut it alike. It comes first where it is the
            # embedding and last where it is the head.
            chunk = uses[spec.name][0]
            return chunk, 0 if len(spec.chunks) == 1 else -1 if chunk == spec.chunks[0] else 1

        trained = sorted((spec for spec in held if not spec.frozen), key=section)
        for (chunk, _), specs in groupby(trained, section):
            self._place_section(list(specs), chunk, bucket_size)
        self.gradient_size = self.parameter_size
        for spec in held:
            if spec.frozen:
                assert self.group_of(spec) == "data", "frozen weights are divided as if all data ranks held them"
                self._place(spec, uses=0)
        self.by_name = {placement.spec.name: placement for placement in self.placements}
        self._stops = [bucket.flat.stop for bucket in self.buckets]
        self._place_state()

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
            state = self._states[bucket]
            start = bucket.flat.start + shard * len(state)
            if part := overlap(flat, range(start, start + len(state))):
                yield ParamRange(parameter, part, shifted(part, state.start - start))

    def _buckets_of(self, flat: range) -> list[Bucket]:
        return self.buckets[bisect_right(self._stops, flat.start) : bisect_left(self._stops, flat.stop) + 1]

    def _place_section(self, specs: list[ParameterSpec], chunk: int, bucket_size: int) -> None:
        """Neighbouring layers share a bucket while they fit, so that small ones do not cost a collective each.

        A layer that is too large for one bucket is cut into equal ones, which it has to itself.
        """
        totals = {group: sum(self._size(it) for it in specs if self.group_of(it) == group) for group in self._shards}
        for group, of_group in groupby(specs, self.group_of):
            start, unit = self.parameter_size, self._unit(group)
            limit = unit * max(1, bucket_size // unit, math.ceil(totals[group] / (unit * _MAX_BUCKETS)))
            for layer in (list(layer) for _, layer in groupby(of_group, lambda spec: spec.layer)):
                if self.parameter_size - start + sum(map(self._size, layer)) > limit:
                    start = self._close_buckets(start, chunk, group, limit)
                for spec in layer:
                    self._place(spec, len(self._uses[spec.name]))
            self._close_buckets(start, chunk, group, limit)

    def _close_buckets(self, start: int, chunk: int, group: ReduceGroup, limit: int) -> int:
        """Pad what was placed since `start` so that it shards evenly, and cut it into buckets. Returns their end."""
        unit = self._unit(group)
        if units := math.ceil((self.parameter_size - start) / unit):
            for part in split(units, math.ceil(units * unit / limit)):
                self.buckets.append(Bucket(range(start + part.start * unit, start + part.stop * unit), chunk, group))
        self.parameter_size = start + units * unit
        return self.parameter_size

    def _place_state(self) -> None:
        self.state_ranges: dict[ReduceGroup, range] = {}
        self._states: dict[Bucket, range] = {}  # Where a rank's shard of each bucket lies in a row of its state.
        size = 0
        for group, shards in self._shards.items():
            start = size
            for bucket in (bucket for bucket in self.buckets if bucket.group == group):
                self._states[bucket] = shifted(range(len(bucket.flat) // shards), size)
                size = self._states[bucket].stop
            self.state_ranges[group] = range(start, size)

    def _unit(self, group: ReduceGroup) -> int:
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
