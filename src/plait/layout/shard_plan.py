"""The pure function from a model's shapes and a layout to every rank's shard map."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

from plait.layout.degrees import SHARD_AXES, Layout, overlap, shifted, split
from plait.layout.shard_map import Bucket, Extent, ParamRange, Piece, Placement, ShardMap
from plait.layout.specs import ParameterSpec, TensorSpec

# Every parameter and every cut starts on a multiple of this. Matmuls want aligned operands, and vectorised kernels
# then have no scalar tail, whose different rounding would let two copies of a weight drift apart.
ALIGNMENT = 64
DEFAULT_BUCKET_SIZE = 1 << 25
_MOST_BUCKETS = 1 << 14  # In a chunk. A size meant as megabytes would otherwise make millions.


@dataclass(frozen=True)
class ShardPlan:
    """Plain data, which `pydantic.TypeAdapter` takes to JSON and back. Any process can work out any rank's map."""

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
        holding, shard = self._holding(rank), layout.index(rank, *SHARD_AXES)
        state_size = holding.gradient_size // holding.shards
        # Replicas keep equal state, so each answers for a part of it.
        my_state = split(state_size, layout.dp)[layout.index(rank, "dp")]
        frozen = split(holding.parameter_size - holding.gradient_size, layout.size("dp", *SHARD_AXES))
        my_frozen = shifted(frozen[layout.index(rank, "dp", *SHARD_AXES)], holding.gradient_size)
        spans, owned_ranges = [], []
        owned: list[Extent] = []
        owned_frozen: list[Extent] = []
        for placement in holding.placements:
            name = placement.spec.name
            spans += holding.spans(name, range(placement.flat.start, _round_up(placement.flat.stop)), shard)
            for piece in placement.pieces:
                first_held = self._first_held(rank, placement.spec, piece)
                if part := overlap(first_held, my_frozen):
                    owned_frozen += piece.extents(part, part.start)
                for span in holding.spans(name, first_held, shard):
                    if state := overlap(span.state, my_state):
                        flat = shifted(state, span.flat.start - span.state.start)
                        owned_ranges.append(ParamRange(name, flat, state))
                        owned += piece.extents(flat, state.start)
        return ShardMap(
            rank=rank,
            placements=tuple(holding.placements),
            buckets=tuple(holding.buckets),
            parameter_size=holding.parameter_size,
            gradient_size=holding.gradient_size,
            state_size=state_size,
            param_ranges=tuple(spans),
            owned_ranges=tuple(owned_ranges),
            owned=tuple(owned),
            owned_frozen=tuple(owned_frozen),
            replicas=self._copies(rank),
        )

    def _first_held(self, rank: int, parameter: ParameterSpec, piece: Piece) -> range:
        """The part of a piece that no earlier stage or tensor-parallel rank holds."""
        if self.layout.index(rank, "pp") != self._stages(parameter)[0]:
            return range(0)
        if piece.tp_index == 0 or piece.tensor.dim != 0:
            return piece.flat
        before, mine = (piece.tensor.flat_window(index) for index in (piece.tp_index - 1, piece.tp_index))
        return piece.flat[len(overlap(before, mine)) :]

    def _copies(self, rank: int) -> dict[int, tuple[ParamRange, ...]]:
        """Tied weights, norms under tp, and KV heads that straddle a cut: all are simply held more than once."""
        holding, shard = self._holding(rank), self.layout.index(rank, *SHARD_AXES)
        copies = defaultdict(list)
        for placement in holding.placements:
            name = placement.spec.name
            for piece, holder, mine, theirs in self._held_elsewhere(rank, placement):
                peers = self.layout.group(holder, *SHARD_AXES)
                for span in holding.spans(name, shifted(mine, piece.flat.start), shard):
                    to_theirs = theirs.start - mine.start - piece.flat.start
                    for their_shard, flat, _ in self._holding(holder).cuts(shifted(span.flat, to_theirs)):
                        flat = shifted(flat, -to_theirs)
                        state = shifted(flat, span.state.start - span.flat.start)
                        copies[peers[their_shard]].append(ParamRange(name, flat, state))
        # The sort is stable, and within a parameter both sides already run in the same order.
        return {peer: tuple(sorted(copies[peer], key=lambda span: span.parameter)) for peer in sorted(copies)}

    def _held_elsewhere(self, rank: int, placement: Placement) -> Iterator[tuple[Piece, int, range, range]]:
        """Yield a piece, another holder of it, the common part within the piece, and that part in their buffer."""
        stages = () if placement.spec.frozen else self._stages(placement.spec)
        for (number, piece), stage, tp_index in product(enumerate(placement.pieces), stages, range(self.layout.tp)):
            if piece.tensor.dim != 0 or (holder := self.layout.move(rank, pp=stage, tp=tp_index)) == rank:
                continue
            mine, theirs = piece.tensor.flat_window(piece.tp_index), piece.tensor.flat_window(tp_index)
            if common := overlap(mine, theirs):
                other = self._holding(holder).by_name[placement.spec.name].pieces[number]
                yield piece, holder, shifted(common, -mine.start), shifted(common, other.flat.start - theirs.start)

    def _stages(self, parameter: ParameterSpec) -> list[int]:
        return sorted({chunk % self.layout.pp for chunk in parameter.chunks})

    def _holding(self, rank: int) -> "_Holding":
        place = self.layout.index(rank, "pp"), self.layout.index(rank, "tp")
        if place not in self._holdings:
            self._holdings[place] = _Holding(self, *place)
        return self._holdings[place]

    @cached_property
    def _holdings(self) -> dict[tuple[int, int], "_Holding"]:
        return {}


class _Holding:
    """The parameter buffer of one stage and tensor-parallel rank, which all its replicas have in common."""

    def __init__(self, plan: ShardPlan, stage: int, tp_index: int) -> None:
        self.shards = plan.layout.size(*SHARD_AXES)
        self.placements: list[Placement] = []
        self.buckets: list[Bucket] = []
        self.parameter_size = 0
        uses = {spec.name: [c for c in spec.chunks if c % plan.layout.pp == stage] for spec in plan.parameters}
        held = [spec for spec in plan.parameters if uses[spec.name]]

        def section(spec: ParameterSpec) -> tuple[int, int]:
            # A tied weight has buckets of its own, so that both stages cut it alike. It comes first where it is the
            # embedding and last where it is the head.
            chunk = uses[spec.name][0]
            return chunk, 0 if len(spec.chunks) == 1 else -1 if chunk == spec.chunks[0] else 1

        for (chunk, _), specs in groupby(sorted((spec for spec in held if not spec.frozen), key=section), section):
            start = self.parameter_size
            for spec in specs:
                self._place(spec, tp_index, len(uses[spec.name]))
            self._cut_into_buckets(start, chunk, plan.bucket_size)
        self.gradient_size = self.parameter_size
        for spec in held:
            if spec.frozen:
                self._place(spec, tp_index, uses=0)
        self.by_name = {placement.spec.name: placement for placement in self.placements}

    def cuts(self, flat: range) -> Iterator[tuple[int, range, range]]:
        """Divide a range among the shards: yield a shard, its part, and where that lies in its state."""
        while flat and flat.start < self.gradient_size:
            bucket = self.buckets[bisect_right(self.buckets, flat.start, key=lambda bucket: bucket.flat.start) - 1].flat
            cut = len(bucket) // self.shards
            shard, within = divmod(flat.start - bucket.start, cut)
            part = flat[: cut - within]
            yield shard, part, shifted(range(len(part)), bucket.start // self.shards + within)
            flat = flat[len(part) :]

    def spans(self, parameter: str, flat: range, shard: int) -> list[ParamRange]:
        return [ParamRange(parameter, part, state) for keeper, part, state in self.cuts(flat) if keeper == shard]

    def _place(self, spec: ParameterSpec, tp_index: int, uses: int) -> None:
        start = stop = self.parameter_size
        pieces = []
        for tensor in spec.tensors:
            pieces.append(Piece(tensor, tp_index, range(stop, stop + math.prod(tensor.local_shape(tp_index)))))
            stop = pieces[-1].flat.stop
        self.placements.append(Placement(spec, spec.local_shape(tp_index), range(start, stop), tuple(pieces), uses))
        self.parameter_size = _round_up(stop)

    def _cut_into_buckets(self, start: int, chunk: int, bucket_size: int) -> None:
        unit = ALIGNMENT * self.shards
        units = math.ceil((self.parameter_size - start) / unit)
        if units:
            for part in split(units, min(_MOST_BUCKETS, math.ceil(units / max(1, bucket_size // unit)))):
                self.buckets.append(Bucket(range(start + part.start * unit, start + part.stop * unit), chunk))
        self.parameter_size = start + units * unit


def _round_up(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
