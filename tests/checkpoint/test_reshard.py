"""Any layout to any layout, bit for bit."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.checkpoint.loading import read
from plait.checkpoint.saving import write
from plait.errors import PlaitError
from plait.layout.degrees import Layout
from plait.layout.shard_map import Extent
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import ParameterSpec, TensorSpec
from tests.checkpoint.states import (
    assert_holds,
    blank,
    names,
    put,
    read_part,
    resume,
    resumed_step,
    save,
    small_plan,
    truth,
    world,
)
from tests.layout.plans import indices, layouts, make_plan
from tests.ranks import run_on_ranks

PARTS = ("model", "master_weights", "optimizer", "ema")


def stored_bytes(checkpoint, parts=PARTS):
    found = ((part, key, tensor) for part in parts for key, tensor in read_part(checkpoint, part).items())
    return {(part, key): tensor.reshape(-1).view(torch.uint8).numpy().tobytes() for part, key, tensor in found}


def shrink_segments(patch):
    """So that even these tensors stream in many pieces, over many rounds."""
    patch.setattr(read, "SLICE_ELEMENTS", 320)
    patch.setattr(write, "SLICE_ELEMENTS", 320)
    patch.setattr(write, "_ROUND_BYTES", 6000)


@given(*[st.integers(low, high) for low, high in ((0, 9), (1, 5), (1, 6), (0, 4), (0, 60), (0, 60))])
def test_clipping_keeps_exactly_the_elements_in_the_range(start, rows, width, gap, low, length):
    extent = Extent("x", start, rows, width, width + gap, 7)
    pieces = list(extent.clip(low, low + length))
    found = [(place, piece.offset + n) for piece in pieces for n, place in enumerate(indices(piece).tolist())]
    assert found == [(place, 7 + n) for n, place in enumerate(indices(extent).tolist()) if low <= place < low + length]


def test_safetensors_reads_whole_tensors_under_their_names(tmp_path):
    plan = small_plan(tp=2, sharding=3)
    save(tmp_path, 1, plan, ema=True)
    values, stored = truth(plan, 1), {part: read_part(tmp_path / "checkpoint-1", part) for part in PARTS}
    trained = set(plan.tensors) - plan.frozen
    assert set(stored["model"]) == set(plan.tensors)
    assert set(stored["master_weights"]) == set(stored["ema"]) == trained
    assert len(stored["optimizer"]) == 2 * len(trained)
    for name, spec in plan.tensors.items():
        assert torch.equal(stored["model"][name], values["master"][name].view(spec.shape).bfloat16())
    for name in trained:
        places = {"master": ("master_weights", name), "ema": ("ema", name)}
        places |= {row: ("optimizer", f"{name}/{row}") for row in ("exp_avg", "exp_avg_sq")}
        for row, (part, key) in places.items():
            assert torch.equal(stored[part][key], values[row][name].view(plan.tensors[name].shape))


@settings(max_examples=12)
@given(st.lists(layouts().filter(lambda layout: layout.world_size <= 18), min_size=2, max_size=3), st.booleans())
def test_a_chain_of_layouts_changes_no_bit(chain, tied):
    plans = [make_plan(layout, layers=2, tied=tied, frozen=True, experts=2) for layout in (*chain, chain[0])]
    values = truth(plans[0], 1)
    owned = {rank: put(blank(plans[0], rank, ema=True), values) for rank in range(chain[0].world_size)}
    with tempfile.TemporaryDirectory() as top, pytest.MonkeyPatch.context() as patch:
        shrink_segments(patch)
        folders = [Path(top, str(number)) for number in range(len(chain))]
        for folder, plan, following in zip(folders, plans, plans[1:], strict=False):
            save(folder, 1, plan, owned=owned)
            assert stored_bytes(folder / "checkpoint-1") == stored_bytes(folders[0] / "checkpoint-1")
            ranks = range(following.layout.world_size)
            owned = {rank: resume(folder, following, rank=rank, ema=True)[1] for rank in ranks}
    for share in owned.values():
        assert_holds(share, values)


AXES_IN_TURN = [{"sharding": 4}, {"tp": 4}, {"pp": 2, "vpp": 2, "dp": 2}, {"sep": 2, "tp": 2}, {"sharding": 4}]


def _pass_along(top):
    peers, owned = world(), None
    with pytest.MonkeyPatch.context() as patch:
        shrink_segments(patch)
        for number, degrees in enumerate(AXES_IN_TURN):
            plan = small_plan(**degrees)
            if number:
                owned = {peers.index: resume(Path(top, str(number - 1)), plan, ema=True, peers=peers)[1]}
                assert_holds(owned[peers.index], truth(plan, 1))
            save(Path(top, str(number)), 1, plan, ema=True, owned=owned, peers=peers)
            save(Path(top, f"int4-{number}"), 1, plan, peers=peers, compress="int4")


def test_ranks_pass_a_state_through_every_axis(tmp_path):
    run_on_ranks(_pass_along, 4, str(tmp_path))
    save(tmp_path / "alone", 1, ema=True)
    save(tmp_path / "int4", 1, compress="int4")
    for number in range(len(AXES_IN_TURN)):
        checkpoint, compressed = tmp_path / f"{number}/checkpoint-1", tmp_path / f"int4-{number}/checkpoint-1"
        assert names(checkpoint.parent) == ["checkpoint-1"]
        assert stored_bytes(checkpoint) == stored_bytes(tmp_path / "alone/checkpoint-1")
        assert stored_bytes(compressed, ["optimizer"]) == stored_bytes(tmp_path / "int4/checkpoint-1", ["optimizer"])


def _lopsided_plan(**degrees):
    """All that is trained is one element on the first stage."""
    last = Layout(**degrees).chunks - 1
    return ShardPlan(
        (
            ParameterSpec("one", (TensorSpec("one", (1,)),), (0,)),
            ParameterSpec("none", (TensorSpec("none", (0, 3)),), (0,)),
            ParameterSpec("still", (TensorSpec("still", (3, 5)),), (last,), frozen=True),
        ),
        Layout(**degrees),
    )


def _save_and_load_lopsided(folder):
    peers, plan = world(), _lopsided_plan(pp=2, sharding=2)
    save(folder, 3, plan, peers=peers)
    return resumed_step(Path(folder), plan, peers=peers), len(plan.map(peers.index).owned)


def test_ranks_that_own_nothing_save_and_load(tmp_path):
    results = run_on_ranks(_save_and_load_lopsided, 4, str(tmp_path))
    assert results == [[3, 1], [3, 0], [3, 0], [3, 0]]
    assert read_part(tmp_path / "checkpoint-3", "model")["none"].shape == (0, 3)


def _save_unevenly(folder):
    peers, plan = world(), small_plan(tp=2, sharding=2)
    mine = [(), (3, 0, 1), (2,)][peers.index]
    save(folder, 1, plan, peers=peers, owned={rank: put(blank(plan, rank), truth(plan, 1)) for rank in mine})


def test_a_process_may_hold_any_of_the_ranks(tmp_path):
    run_on_ranks(_save_unevenly, 3, str(tmp_path))
    assert resumed_step(tmp_path) == 1


def test_a_missing_share_is_never_saved(tmp_path):
    plan = small_plan(sharding=2)
    with pytest.raises(PlaitError, match=r"share of .* is missing"):
        save(tmp_path, 1, plan, owned={0: put(blank(plan, 0), truth(plan, 1))})
    assert names(tmp_path) == []


@pytest.mark.gpu
def test_state_on_a_gpu_is_saved_and_loaded(tmp_path):
    from plait.config.checkpoint import SaveSettings
    from tests.checkpoint.states import restore_into

    plan, other = small_plan(tp=2), small_plan(sharding=2)
    save(tmp_path, 1, plan, owned={rank: put(blank(plan, rank, device="cuda"), truth(plan, 1)) for rank in (0, 1)})
    owned = blank(other, 1, device="cuda")
    restore_into(owned, tmp_path, other, SaveSettings())
    assert_holds(owned, truth(plan, 1))
