from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from plait.layout.degrees import AXES, REDUCE_AXES, Layout, overlap, split
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import ParameterSpec, TensorSpec
from plait.layout.stage_buffer import ALIGNMENT
from tests.layout.plans import indices, layouts, make_plan


@st.composite
def plans(draw):
    kv_heads = draw(st.integers(1, 4))
    return make_plan(
        draw(layouts()),
        hidden=draw(st.integers(1, 40)),
        heads=kv_heads * draw(st.integers(3, 5)),
        kv_heads=kv_heads,
        vocab=draw(st.integers(1, 120)),
        layers=draw(st.integers(1, 6)),
        tied=draw(st.booleans()),
        frozen=draw(st.sampled_from([False, True, "replicas"])),
        bucket=draw(st.sampled_from([1, 700, 5000, 1 << 20])),
        experts=draw(st.sampled_from([0, 2, 5])),
    )


def numbered(plan):
    """Whole tensors in which every element of the model has a number of its own, from 1."""
    tensors, first = {}, 1
    for name, tensor in plan.tensors.items():
        tensors[name] = torch.arange(first, first + tensor.numel).view(tensor.shape)
        first += tensor.numel
    return tensors


def filled(shard_map, tensors):
    """The parameter buffer and a state row, filled by slicing and not through extents."""
    flat, state = (torch.zeros(size, dtype=torch.long) for size in (shard_map.parameter_size, shard_map.state_size))
    for placement in shard_map.placements:
        for tensor, tp_index, where in placement.pieces:
            held = tensors[tensor.name]
            if tensor.windows:
                start, stop = tensor.windows[tp_index]
                held = held.narrow(tensor.dim, start, stop - start)
            flat[where.start : where.stop] = held.flatten()
    for it in shard_map.param_ranges:
        state[it.state.start : it.state.stop] = flat[it.flat.start : it.flat.stop]
    return flat, state


@settings(max_examples=60)
@given(plans())
def test_every_element_has_exactly_one_owner_who_holds_it_where_the_map_says(plan):
    tensors, seen = numbered(plan), []
    for rank in range(plan.layout.world_size):
        shard_map = plan.map(rank)
        flat, state = filled(shard_map, tensors)
        for buffer, extents in ((state, shard_map.owned), (flat, shard_map.owned_frozen)):
            for extent in extents:
                seen.append(buffer[extent.offset : extent.offset + extent.size])
                assert torch.equal(seen[-1], tensors[extent.name].flatten()[indices(extent)])
        assert all(a.offset + a.size <= b.offset for a, b in pairwise(shard_map.owned))
        assert sum(len(it.flat) for it in shard_map.owned_ranges) == sum(e.size for e in shard_map.owned)
        assert all(it.flat.start % ALIGNMENT == len(it.flat) % ALIGNMENT == 0 for it in shard_map.param_ranges)
    assert torch.equal(torch.cat(seen).sort().values, torch.cat([tensor.flatten() for tensor in tensors.values()]))


@settings(max_examples=40)
@given(plans())
def test_replicas_pair_up_exactly_the_elements_that_two_ranks_of_a_replica_update(plan):
    tensors, ranks = numbered(plan), range(plan.layout.world_size // plan.layout.dp)
    listed, kept = defaultdict(list), {}
    for rank in ranks:
        shard_map = plan.map(rank)
        flat, state = filled(shard_map, tensors)
        kept[rank] = set(state.tolist()) - {0}
        for peer, ranges in shard_map.replicas.items():
            listed[rank, peer] = [n for it in ranges for n in flat[it.flat.start : it.flat.stop].tolist()]
            assert listed[rank, peer] == [n for s in ranges for n in state[s.state.start : s.state.stop].tolist()]
    for rank in ranks:
        for peer in ranks[:rank]:
            assert listed[rank, peer] == listed[peer, rank]
            assert sorted(listed[rank, peer]) == sorted(kept[rank] & kept[peer])


@settings(max_examples=60)
@given(plans())
def test_a_bucket_holds_whole_layers_or_a_part_of_one(plan):
    for rank in range(plan.layout.world_size // plan.layout.dp):
        shard_map = plan.map(rank)
        buckets = [bucket.flat for bucket in shard_map.buckets]
        assert [0, *(it.stop for it in buckets)] == [*(it.start for it in buckets), shard_map.gradient_size]
        for flat, _, group in shard_map.buckets:
            unit = ALIGNMENT * plan.layout.size(*REDUCE_AXES[group][0])
            assert len(flat) % unit == 0
            assert 0 < len(flat) <= max(unit, plan.bucket_size)
        layers = [{it.spec.layer for it in shard_map.placements if overlap(it.flat, bucket)} for bucket in buckets]
        for layer in set().union(*layers) - {None}:
            for group in REDUCE_AXES:
                holding = [found for found, it in zip(layers, shard_map.buckets, strict=True) if it.group == group]
                holding = [found for found in holding if layer in found]
                assert len(holding) == 1 or all(found == {layer} for found in holding)


def bucket_sizes(sizes, bucket_size):
    specs = [ParameterSpec(str(n), (TensorSpec(str(n), (size,)),), layer=n) for n, size in enumerate(sizes)]
    return [len(it.flat) for it in ShardPlan(tuple(specs), Layout(), bucket_size).map(0).buckets]


def test_small_layers_share_a_bucket_and_a_large_one_is_cut_evenly():
    assert bucket_sizes([256] * 5 + [1280, 64], 1024) == [1024, 256, 640, 640, 64]


@settings(max_examples=40)
@given(plans())
def test_the_ranks_that_reduce_a_bucket_together_hold_the_same_elements_in_it(plan):
    tensors, layout, held = numbered(plan), plan.layout, defaultdict(list)
    for rank in range(layout.world_size):
        shard_map = plan.map(rank)
        flat = filled(shard_map, tensors)[0]
        for group, (shard_axes, replica_axis) in REDUCE_AXES.items():
            buckets = [flat[it.flat.start : it.flat.stop].tolist() for it in shard_map.buckets if it.group == group]
            held[group, layout.group(rank, *shard_axes, replica_axis)].append(buckets)
    assert all(buckets == first for first, *others in held.values() for buckets in others)


def test_an_ep_rank_holds_its_share_of_the_experts_in_order():
    plan = make_plan(Layout(dp=2, sharding=2, ep=4), layers=1, experts=3)
    downs = [next(it for it in plan.map(rank).placements if it.spec.name == "0.down") for rank in range(4)]
    assert [it.shape for it in downs] == [(0, 24, 7), (1, 24, 7), (1, 24, 7), (1, 24, 7)]
    assert [piece.tensor.name for it in downs for piece in it.pieces] == [f"0.experts.{n}.down" for n in range(3)]


@given(layouts(6), st.randoms())
def test_the_expert_axes_arrange_a_stages_data_ranks_again(layout, random):
    rank, axes = random.randrange(layout.world_size), ("ep", "expert_shard", "expert_dp")
    ranks = layout.group(rank, "sep", "sharding", "dp")
    assert layout.group(rank, *axes) == ranks
    assert len(layout.group(rank, "ep")) == layout.ep
    assert len({tuple(layout.index(peer, axis) for axis in axes) for peer in ranks}) == len(ranks)
    assert all(layout.group(rank, axis)[layout.index(rank, axis)] == rank for axis in axes)


def test_extents_pack_alike_only_with_the_same_elements_in_the_same_order():
    def owned(layout, rank=0, **options):
        return make_plan(layout, **options).map(rank).owned_extents

    whole = owned(Layout())
    assert whole.packs_like(whole.packed())
    assert not whole.packs_like(replace(whole, trained=whole.trained[::-1]))
    assert not whole.packs_like(replace(whole, frozen=whole.trained[:1]))
    assert not owned(Layout(sharding=2)).packs_like(owned(Layout(sharding=2), bucket=512))
    assert not owned(Layout(tp=2)).packs_like(owned(Layout(tp=2), rank=1))


@given(layouts(4), st.sets(st.sampled_from(AXES)), st.randoms())
def test_a_rank_stands_in_its_group_at_its_index(layout, axes, random):
    rank = random.randrange(layout.world_size)
    group = layout.group(rank, *axes)
    assert len(group) == layout.size(*axes)
    assert group[layout.index(rank, *axes)] == rank
    assert all(layout.group(peer, *axes) == group for peer in group[:3])


def test_ranks_are_ordered_tp_sep_sharding_pp_dp():
    layout = Layout(dp=2, sharding=2, pp=2, tp=2, sep=2)
    assert [layout.group(0, axis)[1] for axis in ("tp", "sep", "sharding", "pp", "dp")] == [1, 2, 4, 8, 16]


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 9))
def test_a_finer_split_refines_a_coarser_one(total, coarse, fine):
    assert [part.start for part in split(total, coarse * fine)[::fine]] == [part.start for part in split(total, coarse)]


def test_a_plan_travels_as_json():
    plan, adapter = make_plan(Layout(pp=2, tp=2, dp=2, ep=2), experts=3), TypeAdapter(ShardPlan)
    assert plan.map(3) == adapter.validate_json(adapter.dump_json(plan)).map(3)


def test_a_bucket_size_meant_as_megabytes_makes_a_bounded_number_of_buckets():
    plan = ShardPlan((ParameterSpec("big", (TensorSpec("big", (1 << 20, 1 << 13)),)),), Layout(), bucket_size=25)
    assert len(plan.map(0).buckets) == 1 << 14
    assert len(bucket_sizes([1 << 26] * 80, 25)) <= (1 << 14) + 80
