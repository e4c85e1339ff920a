"""The pure function from a model's shapes and a layout to every rank's shard map."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

from plait.layout.degrees import SHARD_AXES, Layout, ReduceGroup, overlap, shifted, split
from plait.layout.shard_map import Bucket, Extent, ParamRange, Piece, Placement, ShardMap
from plait.layout.specs import ParameterSpec, TensorSpec

# Every parameter and every shard of a bucket starts on a multiple of this. Matmuls want aligned operands, and
# vectorised kernels then have no scalar tail, whose different rounding would let two replicas of a weight drift apart.
ALIGNMENT = 64
DEFAULT_BUCKET_SIZE = 1 << 25
_MAX_BUCKETS = 1 << 14  # Roughly, in a chunk. A size meant as megabytes would otherwise make millions.


@dataclass(frozen=True)
class ShardPlan:
    """Plain data, from which any process of a job can work out any rank's map.

    Snapshots store it as JSON, so its field names and those of the specs must stay. But never take the `map` of a
    stored plan: the version that stored it may have had another bucket rule.
    """

    parameters: tuple[ParameterSpec, ...]  # In the order of the forward pass.
    layout: Layout
    bucket_size: int = DEFAULT_BUCKET_SIZE  # In elements, at most.

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        return {tensor.name: tensor for parameter in self.parameters for tensor in parameter.tensors}

    @cached_property
    def frozen(self) -> frozenset[str]:
        """The names of the tensors that have no gradient and no optimizer state."""
        return frozenset(t.name for parameter in self.parameters if parameter.frozen for t in parameter.tensors)

    def map(self, rank: int) -> ShardMap:
        layout = self.layout
        buffer, shard = self._stage_buffer(rank), layout.index(rank, *SHARD_AXES)
        state_size = buffer.gradient_size // buffer.shards
        # The dp ranks keep equal state, so each owns a part of it.
        my_state = split(state_size, layout.dp)[layout.index(rank, "dp")]
        frozen = split(buffer.parameter_size - buffer.gradient_size, layout.size("dp", *SHARD_AXES))
        my_frozen = shifted(frozen[layout.index(rank, "dp", *SHARD_AXES)], buffer.gradient_size)
        ranges, owned_ranges = [], []
        owned: list[Extent] = []
        owned_frozen: list[Extent] = []
        for placement in buffer.placements:
            name = placement.spec.name
            ranges += buffer.ranges(name, range(placement.flat.start, _round_up(placement.flat.stop)), shard)
            for piece in placement.pieces:
                first_held = self._first_held(rank, placement.spec, piece)
                if part := overlap(first_held, my_frozen):
                    owned_frozen += piece.extents(part, part.start)
                for kept in buffer.ranges(name, first_held, shard):
                    if state := overlap(kept.state, my_state):
                        flat = shifted(state, kept.flat.start - kept.state.start)
                        owned_ranges.append(ParamRange(name, flat, state))
                        owned += piece.extents(flat, state.start)
        return ShardMap(
            rank=rank,
            placements=tuple(buffer.placements),
            buckets=tuple(buffer.buckets),
            parameter_size=buffer.parameter_size,
            gradient_size=buffer.gradient_size,
            state_size=state_size,
            param_ranges=tuple(ranges),
            owned_ranges=tuple(owned_ranges),
            owned=tuple(owned),
            owned_frozen=tuple(owned_frozen),
            replicas=self._replicas(rank),
        )

    def _first_held(self, rank: int, parameter: ParameterSpec, piece: Piece) -> range:
        """The part of a piece that no earlier stage or tensor-parallel rank holds."""
        if self.layout.index(rank, "pp") != self._stages(parameter)[0]:
            return range(0)
        if piece.tp_index == 0 or piece.tensor.dim != 0:
            return piece.flat
        before, mine = (piece.tensor.flat_window(index) for index in (piece.tp_index - 1, piece.tp_index))
        return piece.flat[len(overlap(before, mine)) :]

    def _replicas(self, rank: int) -> dict[int, tuple[ParamRange, ...]]:
        """Tied weights, norms under tp, and KV heads that straddle a cut: all are simply held more than once."""
        buffer, shard = self._stage_buffer(rank), self.layout.index(rank, *SHARD_AXES)
        replicas = defaultdict(list)
        for placement in buffer.placements:
            name = placement.spec.name
            for piece, holder, mine, theirs in self._held_elsewhere(rank, placement):
                peers = self.layout.group(holder, *SHARD_AXES)
                for kept in buffer.ranges(name, shifted(mine, piece.flat.start), shard):
                    to_theirs = theirs.start - mine.start - piece.flat.start
                    for their_shard, flat, _ in self._stage_buffer(holder).divide(shifted(kept.flat, to_theirs)):
                        flat = shifted(flat, -to_theirs)
                        state = shifted(flat, kept.state.start - kept.flat.start)
                        replicas[peers[their_shard]].append(ParamRange(name, flat, state))
        # The sort is stable, and within a parameter both sides already run in the same order.
        return {peer: tuple(sorted(replicas[peer], key=lambda it: it.parameter)) for peer in sorted(replicas)}

    def _held_elsewhere(self, rank: int, placement: Placement) -> Iterator[tuple[Piece, int, range, range]]:
        """Yield a piece, another holder of it, the common part within the piece, and that part in their buffer."""
        stages = () if placement.spec.frozen else self._stages(placement.spec)
        for (number, piece), stage, tp_index in product(enumerate(placement.pieces), stages, range(self.layout.tp)):
            if piece.tensor.dim != 0 or (holder := self.layout.move(rank, pp=stage, tp=tp_index)) == rank:
                continue
            mine, theirs = piece.tensor.flat_window(piece.tp_index), piece.tensor.flat_window(tp_index)
            if common := overlap(mine, theirs):
                other = self._stage_buffer(holder).by_name[placement.spec.name].pieces[number]
                yield piece, holder, shifted(common, -mine.start), shifted(common, other.flat.start - theirs.start)

    def _stages(self, parameter: ParameterSpec) -> list[int]:
        return sorted({chunk % self.layout.pp for chunk in parameter.chunks})

    def _stage_buffer(self, rank: int) -> "_StageBuffer":
        place = self.layout.index(rank, "pp"), self.layout.index(rank, "tp")
        if place not in self._stage_buffers:
            self._stage_buffers[place] = _StageBuffer(self, *place)
        return self._stage_buffers[place]

    @cached_property
    def _stage_buffers(self) -> dict[tuple[int, int], "_StageBuffer"]:
        return {}


class _StageBuffer:
    """The parameter buffer of one stage and tensor-parallel rank. It is the same on all its dp and shard ranks."""

    def __init__(self, plan: ShardPlan, stage: int, tp_index: int) -> None:
        self.shards = plan.layout.size(*SHARD_AXES)
        self.placements: list[Placement] = []
        self.buckets: list[Bucket] = []
        self.parameter_size = 0
        self._tp_index, self._unit = tp_index, ALIGNMENT * self.shards  # A bucket's size is a multiple of the unit.
        uses = {spec.name: [c for c in spec.chunks if c % plan.layout.pp == stage] for spec in plan.parameters}
        self._uses = uses  # The chunks of this stage that use each parameter.
        held = [spec for spec in plan.parameters if uses[spec.name]]

        def section(spec: ParameterSpec) -> tuple[int, int]:
            # A tied weight has buckets of its own, so that both stages cut it alike. It comes first where it is the
            # embedding and last where it is the head.
            chunk = uses[spec.name][0]
            return chunk, 0 if len(spec.chunks) == 1 else -1 if chunk == spec.chunks[0] else 1

        trained = sorted((spec for spec in held if not spec.frozen), key=section)
        for (chunk, _), specs in groupby(trained, section):
            self._place_section(list(specs), chunk, plan.bucket_size)
        self.gradient_size = self.parameter_size
        for spec in held:
            if spec.frozen:
                self._place(spec, uses=0)
        self.by_name = {placement.spec.name: placement for placement in self.placements}

    def divide(self, flat: range) -> Iterator[tuple[int, range, range]]:
        """Divide a range among the shards: yield a shard, its part, and where that lies in its state."""
        while flat and flat.start < self.gradient_size:
            bucket = self.buckets[bisect_right(self.buckets, flat.start, key=lambda bucket: bucket.flat.start) - 1].flat
            cut = len(bucket) // self.shards
            shard, within = divmod(flat.start - bucket.start, cut)
            part = flat[: cut - within]
            yield shard, part, shifted(range(len(part)), bucket.start // self.shards + within)
            flat = flat[len(part) :]

    def ranges(self, parameter: str, flat: range, shard: int) -> list[ParamRange]:
        return [ParamRange(parameter, part, state) for holder, part, state in self.divide(flat) if holder == shard]

    def _place_section(self, specs: list[ParameterSpec], chunk: int, bucket_size: int) -> None:
        """Neighbouring layers share a bucket while they fit, so that small ones do not cost a collective each.

        A layer that is too large for one bucket is cut into equal ones, which it has to itself.
        """
        total = sum(map(self._size, specs))
        limit = self._unit * max(1, bucket_size // self._unit, math.ceil(total / (self._unit * _MAX_BUCKETS)))
        for group, of_group in groupby(specs, lambda spec: spec.group):
            start = self.parameter_size
            for layer in (list(layer) for _, layer in groupby(of_group, lambda spec: spec.layer)):
                if self.parameter_size - start + sum(map(self._size, layer)) > limit:
                    start = self._close_buckets(start, chunk, group, limit)
                for spec in layer:
                    self._place(spec, len(self._uses[spec.name]))
            self._close_buckets(start, chunk, group, limit)

    def _close_buckets(self, start: int, chunk: int, group: ReduceGroup, limit: int) -> int:
        """Pad what was placed since `start` so that it shards evenly, and cut it into buckets. Returns their end."""
        unit = self._unit
        if units := math.ceil((self.parameter_size - start) / unit):
            for part in split(units, math.ceil(units * unit / limit)):
                self.buckets.append(Bucket(range(start + part.start * unit, start + part.stop * unit), chunk, group))
        self.parameter_size = start + units * unit
        return self.parameter_size

    def _size(self, spec: ParameterSpec) -> int:
        return _round_up(math.prod(spec.local_shape(self._tp_index)))

    def _place(self, spec: ParameterSpec, uses: int) -> None:
        start = stop = self.parameter_size
        pieces, tp_index = [], self._tp_index
        for tensor in spec.tensors:
            pieces.append(Piece(tensor, tp_index, range(stop, stop + math.prod(tensor.local_shape(tp_index)))))
            stop = pieces[-1].flat.stop
        self.placements.append(Placement(spec, spec.local_shape(tp_index), range(start, stop), tuple(pieces), uses))
        self.parameter_size = _round_up(stop)


def _round_up(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
