"""Every holder of a weight reads it right through `Weight`, when each element was loaded by its owner alone."""

from dataclasses import replace

import torch

from plait.layout.degrees import Layout
from plait.parallel.mesh import Mesh
from plait.state.owned import held
from plait.train.state import TrainState
from tests.layout.plans import indices, make_plan
from tests.ranks import run_on_ranks

LAYOUTS = [{"tp": 2, "pp": 2}, {"dp": 2, "sharding": 2, "ep": 2}, {"pp": 2, "sep": 2}, {"tp": 2, "sharding": 2}]


def loaded_state(mesh, stage):
    plan = make_plan(mesh.layout, hidden=7, layers=4, frozen="replicas", experts=3, bucket=256)
    torch.manual_seed(0)
    whole = {name: torch.randn(spec.shape).bfloat16() for name, spec in plan.tensors.items()}

    def load(buffers):
        for buffer, extents in ((buffers.master, buffers.map.owned), (buffers.parameters, buffers.map.owned_frozen)):
            for extent in extents:
                held(buffer, extent).copy_(whole[extent.name].flatten()[indices(extent)])

    state = TrainState(replace(plan, sharding_stage=stage), torch.bfloat16, mesh, None, print)
    state.restore(load)
    return state, whole


def expected(place, whole):
    def window(tensor, tp_index):
        start, stop = tensor.windows[tp_index] if tensor.windows else (0, 0)
        return whole[tensor.name].narrow(tensor.dim, start, stop - start) if tensor.windows else whole[tensor.name]

    parts = [window(tensor, tp_index).flatten() for tensor, tp_index, _ in place.pieces]
    return torch.cat(parts).view(place.shape)


def read_all():
    compared = 0
    for layout in LAYOUTS:
        mesh = Mesh(Layout(**layout), torch.device("cpu"))
        for stage in (1, 3):
            state, whole = loaded_state(mesh, stage)
            # All are read first, so that this also shows that a view which is kept is never overwritten.
            values = [(place, state.reducer.weights[place.spec.name].value) for place in state.buffers.map.placements]
            for place, value in values:
                assert torch.equal(value, expected(place, whole)), (layout, stage, place.spec.name)
                compared += place.spec.frozen
    return compared


def test_frozen_and_trained_weights_reach_all_their_holders():
    assert all(run_on_ranks(read_all, 4))
