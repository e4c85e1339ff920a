"""The generic op, and the norm over all heads that is built on it, against plain autograd."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from plait.layout.degrees import Layout
from plait.layout.heads import Heads
from plait.model.parts import QkNorm
from plait.model.parts.part import Scope
from plait.ops import kernels
from plait.ops.pointwise import differentiable, pointwise
from plait.parallel.mesh import Mesh
from tests.ranks import run_on_ranks


def weight_of(value):
    gradient = torch.zeros(value.shape)
    return SimpleNamespace(value=value, gradient=gradient, add_gradient=gradient.add_, trains=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_computes_in_fp32_rounds_once_and_saves_only_its_inputs(dtype):
    def function(x, weight, order, constant, unused):
        return F.gelu(x[order] * weight) * constant

    torch.manual_seed(0)
    x, constant, upstream = torch.randn(3, 50, 8).to(dtype)
    weight, unused = (weight_of(torch.randn(8).to(dtype)) for _ in range(2))
    order, saved = torch.randperm(50), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        output = pointwise(function, x.requires_grad_(), weight, order, constant, unused)
    output.backward(upstream)
    wide = [it.detach().float().requires_grad_() for it in (x, weight.value)]
    expected = function(*wide, order, constant.float(), None)
    expected.backward(upstream.float())
    assert [it.data_ptr() for it in saved] == [it.data_ptr() for it in (x, order, constant)]
    assert torch.equal(output, expected.to(dtype))
    assert torch.equal(x.grad, wide[0].grad.to(dtype))
    assert torch.equal(weight.gradient, wide[1].grad)
    assert not unused.gradient.any()


def test_a_plain_activation_gives_what_its_fast_form_does():
    def plain(gate_up):
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    gate_up, upstream = torch.randn(9, 16, requires_grad=True), torch.randn(9, 8)
    outputs = [differentiable(function)(gate_up) for function in (plain, kernels.swiglu)]
    torch.testing.assert_close(*((output, *torch.autograd.grad(output, gate_up, upstream)) for output in outputs))


def norm_over_all_heads(queries, keys):
    """The largest error of this rank's output, and of the gradients summed over the ranks."""
    mesh, dim = Mesh(Layout(tp=3), torch.device("cpu"), 60), 4
    torch.manual_seed(0)
    qkv, gains = torch.randn(7, queries + 2 * keys, dim), torch.randn(queries + keys, dim)
    upstream = torch.randn(3, *qkv.shape)  # A shared KV head gets another gradient on each rank.
    by_rank, (whole,) = (Heads.of(queries, keys, ranks) for ranks in (3, 1))
    places = [heads.places_in(whole) for heads in by_rank]

    leaves = qkv.clone().requires_grad_(), gains.clone().requires_grad_()
    *scaled, value = leaves[0].split([queries, keys, keys], 1)
    normed = [F.rms_norm(x, x.shape[1:], w, 0.01) for x, w in zip(scaled, leaves[1].split(queries), strict=True)]
    expected = torch.cat((*normed, value), 1)
    sum((expected * up)[:, its].sum() for up, its in zip(upstream, places, strict=True)).backward()

    heads, mine = by_rank[mesh.rank], places[mesh.rank]
    rows = mine[: len(heads.query)], mine[len(heads.query) : -len(heads.kv)]
    weights = [weight_of(gains[its].flatten()) for its in rows]
    scope = Scope(mesh, {"self_attn.q_norm.weight": weights[0], "self_attn.k_norm.weight": weights[1]}, (), 7, 0)
    output = QkNorm(0.01, all_heads=True).build_all_heads(scope, by_rank)(qkv.requires_grad_()[:, mine])
    output.backward(upstream[mesh.rank][:, mine])
    of_gains = torch.zeros_like(gains)
    for its, weight in zip(rows, weights, strict=True):
        of_gains[its] = weight.gradient.view(-1, dim)
    got = output, mesh.tp.all_reduce(qkv.grad), mesh.tp.all_reduce(of_gains)
    wanted = expected[:, mine], leaves[0].grad, leaves[1].grad
    return max((ours - theirs).abs().max().item() for ours, theirs in zip(got, wanted, strict=True))


@pytest.mark.parametrize(("queries", "keys"), [(8, 2), (4, 1)])
def test_a_norm_over_all_heads_counts_a_shared_kv_head_once(queries, keys):
    assert max(run_on_ranks(norm_over_all_heads, 3, queries, keys)) < 1e-5
