"""The pure function from a model's shapes and a layout to every rank's shard map."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from plait.layout.degrees import REDUCE_AXES, Layout, overlap, shifted, split
from plait.layout.shard_map import Extent, OwnedExtents, ParamRange, Piece, Placement, ShardMap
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
    sharding_stage: int = 1  # It settles which buffers are sharded, but not who owns what.
    omits_frozen: bool = False  # From checkpoints and snapshots. They are an adapter's base, and loaded from that.

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        return tensors_of(self.parameters)

    @cached_property
    def frozen(self) -> frozenset[str]:
        """The names of the tensors that have no gradient and no optimizer state."""
        return frozenset(tensors_of(parameter for parameter in self.parameters if parameter.frozen))

    @cached_property
    def saved_tensors(self) -> dict[str, TensorSpec]:
        return {name: it for name, it in self.tensors.items() if not (self.omits_frozen and name in self.frozen)}

    def saved_extents(self, shard_map: ShardMap) -> OwnedExtents:
        return OwnedExtents(shard_map.owned, () if self.omits_frozen else shard_map.owned_frozen)

    def map(self, rank: int) -> ShardMap:
        layout, buffer = self.layout, self._stage_buffer(rank)
        my_shard = {group: layout.index(rank, *axes) for group, (axes, _) in REDUCE_AXES.items()}
        ranges: list[ParamRange] = []
        owned_ranges: list[ParamRange] = []
        owned: list[Extent] = []
        owned_frozen: list[Extent] = []
        for placement in buffer.placements:
            name, group, frozen = placement.spec.name, buffer.group_of(placement.spec), placement.spec.frozen
            shard, replica_axis = my_shard[group], REDUCE_AXES[group][1]
            of_group = (buffer.frozen_ranges if frozen else buffer.state_ranges)[group]
            # The replicas keep equal state, so each owns a part of it.
            share = split(len(of_group), layout.size(replica_axis))[layout.index(rank, replica_axis)]
            my_state, is_first = shifted(share, of_group.start), self._is_first_stage(rank, placement.spec)
            if not frozen:
                ranges += buffer.ranges(name, range(placement.flat.start, aligned(placement.flat.stop)), shard)
            for piece in placement.pieces if is_first else ():
                for kept in buffer.ranges(name, _first_held(piece), shard):
                    state = overlap(kept.state, my_state)
                    flat = shifted(state, kept.flat.start - kept.state.start)
                    if state and frozen:
                        owned_frozen += piece.extents(flat, state.start if self.sharding_stage == 3 else flat.start)
                    elif state:
                        owned_ranges.append(ParamRange(name, flat, state))
                        owned += piece.extents(flat, state.start)
        buckets = tuple(bucket for unit in buffer.units if not unit.frozen for bucket in unit.buckets)
        state_size, frozen_size = (sum(map(len, it.values())) for it in (buffer.state_ranges, buffer.frozen_ranges))
        return ShardMap(
            rank=rank,
            placements=tuple(buffer.placements),
            buckets=buckets,
            units=tuple(buffer.units),
            shards={bucket: buffer.shard(bucket, my_shard[bucket.group]) for bucket in buffer.buckets},
            parameter_size=frozen_size if self.sharding_stage == 3 else buffer.parameter_size,
            gradient_size=state_size if self.sharding_stage > 1 else sum(len(bucket.flat) for bucket in buckets),
            state_size=state_size,
            state_ranges=buffer.state_ranges,
            param_ranges=tuple(ranges),
            owned_ranges=tuple(sorted(owned_ranges, key=lambda it: it.state.start)),
            owned=tuple(sorted(owned, key=lambda extent: extent.offset)),
            owned_frozen=tuple(sorted(owned_frozen, key=lambda extent: extent.offset)),
            replicas=self._replicas(rank, frozen=False),
            frozen_replicas=self._replicas(rank, frozen=True),
        )

    def _is_first_stage(self, rank: int, parameter: ParameterSpec) -> bool:
        return self.layout.index(rank, "pp") == self._stages(parameter)[0]

    def _replicas(self, rank: int, *, frozen: bool) -> dict[int, tuple[ParamRange, ...]]:
        """Tied weights, norms under tp, and KV heads that straddle a cut: all are simply held more than once."""
        buffer, replicas = self._stage_buffer(rank), defaultdict(list)
        for placement in (it for it in buffer.placements if it.spec.frozen == frozen):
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
        places = product(self._stages(placement.spec), range(self.layout.tp))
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
