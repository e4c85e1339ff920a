"""The pure function from a model's shapes and a layout to every rank's shard map."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from plait.layout.degrees import REDUCE_AXES, SHARD_AXES, Layout, overlap, shifted, split
from plait.layout.shard_map import Extent, ParamRange, Piece, Placement, ShardMap
from plait.layout.specs import ParameterSpec, TensorSpec, tensors_of
from plait.layout.stage_buffer import StageBuffer, aligned

DEFAULT_BUCKET_SIZE = 1 << 25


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
        return tensors_of(self.parameters)

    @cached_property
    def frozen(self) -> frozenset[str]:
        """The names of the tensors that have no gradient and no optimizer state."""
        return frozenset(tensors_of(parameter for parameter in self.parameters if parameter.frozen))

    def map(self, rank: int) -> ShardMap:
        layout, buffer = self.layout, self._stage_buffer(rank)
        frozen = split(buffer.parameter_size - buffer.gradient_size, layout.size("dp", *SHARD_AXES))
        my_frozen = shifted(frozen[layout.index(rank, "dp", *SHARD_AXES)], buffer.gradient_size)
        ranges, owned_ranges = [], []
        owned: list[Extent] = []
        owned_frozen: list[Extent] = []
        for placement in buffer.placements:
            name, group = placement.spec.name, buffer.group_of(placement.spec)
            (shard_axes, replica_axis), of_group = REDUCE_AXES[group], buffer.state_ranges[group]
            shard = layout.index(rank, *shard_axes)
            # The replicas keep equal state, so each owns a part of it.
            share = split(len(of_group), layout.size(replica_axis))[layout.index(rank, replica_axis)]
            my_state, is_first = shifted(share, of_group.start), self._is_first_stage(rank, placement.spec)
            ranges += buffer.ranges(name, range(placement.flat.start, aligned(placement.flat.stop)), shard)
            for piece in placement.pieces if is_first else ():
                first_held = _first_held(piece)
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
            state_size=sum(map(len, buffer.state_ranges.values())),
            state_ranges=buffer.state_ranges,
            param_ranges=tuple(ranges),
            owned_ranges=tuple(sorted(owned_ranges, key=lambda it: it.state.start)),
            owned=tuple(sorted(owned, key=lambda extent: extent.offset)),
            owned_frozen=tuple(owned_frozen),
            replicas=self._replicas(rank),
        )

    def _is_first_stage(self, rank: int, parameter: ParameterSpec) -> bool:
        return self.layout.index(rank, "pp") == self._stages(parameter)[0]

    def _replicas(self, rank: int) -> dict[int, tuple[ParamRange, ...]]:
        """Tied weights, norms under tp, and KV heads that straddle a cut: all are simply held more than once."""
        buffer, replicas = self._stage_buffer(rank), defaultdict(list)
        for placement in buffer.placements:
            name, shard_axes = placement.spec.name, REDUCE_AXES[buffer.group_of(placement.spec)][0]
            shard = self.layout.index(rank, *shard_axes)
            for piece, holder, mine, theirs in self._held_elsewhere(rank, placement):
                for kept in buffer.ranges(name, shifted(mine, piece.flat.start), shard):
                    peers = self.layout.group(holder, *shard_axes)
                    to_theirs = theirs.start - mine.start - piece.flat.start
                    for their_shard, flat in self._stage_buffer(holder).divide(shifted(kept.flat, to_theirs)):
                        flat = shifted(flat, -to_theirs)
                        state = shifted(flat, kept.state.start - kept.flat.start)
                        replicas[peers[their_shard]].append(ParamRange(name, flat, state))
        # The sort is stable, and within a parameter both sides already run in the same order.
        return {peer: tuple(sorted(replicas[peer], key=lambda it: it.parameter)) for peer in sorted(replicas)}

    def _held_elsewhere(self, rank: int, placement: Placement) -> Iterator[tuple[Piece, int, range, range]]:
        """Yield a piece, another holder of it, the common part within the piece, and that part in their buffer."""
        stages = () if placement.spec.frozen else self._stages(placement.spec)
        places = product(stages, range(self.layout.tp))
        holders = [(self.layout.move(rank, pp=stage, tp=tp_index), tp_index) for stage, tp_index in places]
        for (number, piece), (holder, tp_index) in product(enumerate(placement.pieces), holders):
            if piece.tensor.dim != 0 or holder == rank:
                continue
            mine, theirs = piece.tensor.flat_window(piece.tp_index), piece.tensor.flat_window(tp_index)
            if common := overlap(mine, theirs):
                other = self._stage_buffer(holder).by_name[placement.spec.name].pieces[number]
                yield piece, holder, shifted(common, -mine.start), shifted(common, other.flat.start - theirs.start)

    def _stages(self, parameter: ParameterSpec) -> list[int]:
        return sorted({chunk % self.layout.pp for chunk in parameter.chunks})

    def _stage_buffer(self, rank: int) -> StageBuffer:
        place = self.layout.index(rank, "pp"), self.layout.index(rank, "tp"), self.layout.index(rank, "ep")
        if place not in self._stage_buffers:
            self._stage_buffers[place] = StageBuffer(self.parameters, self.layout, self.bucket_size, *place)
        return self._stage_buffers[place]

    @cached_property
    def _stage_buffers(self) -> dict[tuple[int, int, int], StageBuffer]:
        return {}


def _first_held(piece: Piece) -> range:
    """The part of a piece that no earlier tensor-parallel rank holds."""
    if piece.tp_index == 0 or piece.tensor.dim != 0:
        return piece.flat
    before, mine = (piece.tensor.flat_window(index) for index in (piece.tp_index - 1, piece.tp_index))
    return piece.flat[len(overlap(before, mine)) :]
