from types import SimpleNamespace

import numpy as np
import pytest
import torch

from plait.data.batch import MicroBatch
from plait.data.samples import Sample
from plait.ops.attention import attend, attend_with_dropout
from plait.ops.blockwise_attention import Sinks, attend_blockwise

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def batch_of(lengths, device):
    ids = np.zeros(sum(lengths), np.int64)
    return MicroBatch.pack({0: Sample(ids, ids, lengths)}, torch.device(device))


def spelled_out(query, key, value, lengths, window, softcap=None, sinks=None):
    place = torch.arange(len(query), device=query.device)
    document = torch.repeat_interleave(torch.tensor(lengths, device=query.device))
    distance = place[:, None] - place
    visible = (document[:, None] == document) & (distance >= 0) & (distance < (window or len(query)))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(-1, len(query), 1)), -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("lengths", [(256, 256), (7, 7, 7), (1, 30, 4, 5, 6)])
def test_every_path_sees_only_its_own_documents_past_within_the_window(device, dtype, window, lengths):
    torch.manual_seed(0)
    *qkv, gradient = (torch.randn(sum(lengths), heads, 16, device=device).to(dtype) for heads in (6, 2, 2, 6))
    narrow, wide = [x.clone().requires_grad_() for x in qkv], [x.double().requires_grad_() for x in qkv]
    got, expected = attend(*narrow, batch_of(lengths, device), window, 256), spelled_out(*wide, lengths, window)
    results = got, *torch.autograd.grad(got, narrow, gradient)
    for ours, exact in zip(results, (expected, *torch.autograd.grad(expected, wide, gradient.double())), strict=True):
        assert (ours - exact).norm() / exact.norm() < (1e-5 if dtype == torch.float32 else 2**-7)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("dtype", "lengths", "window", "softcap", "has_sinks"),
    [
        (torch.float32, (300, 1, 30, 270), None, 1.5, False),
        (torch.float32, (300, 1, 30, 270), 5, None, True),
        (torch.float32, (1, 1), None, 1.5, True),
        (torch.bfloat16, (290, 7), 270, 1.5, True),
        (torch.float16, (7, 7, 7), None, None, False),
    ],
)
def test_softcaps_and_sinks_have_the_gradients_of_their_formulas(device, dtype, lengths, window, softcap, has_sinks):
    torch.manual_seed(0)
    *qkv, gradient = (torch.randn(sum(lengths), heads, 16, device=device).to(dtype) for heads in (6, 2, 2, 6))
    narrow, wide = [x.clone().requires_grad_() for x in qkv], [x.double().requires_grad_() for x in qkv]
    value, ready = torch.randn(9, device=device).to(dtype), []
    weight = SimpleNamespace(
        value=value, gradient=torch.zeros(9, device=device), trains=True, gradient_ready=lambda: ready.append(1)
    )
    exact_sinks = value.double().requires_grad_()
    got = attend_blockwise(*narrow, batch_of(lengths, device), window, softcap, Sinks(weight, 2) if has_sinks else None)
    expected = spelled_out(*wide, lengths, window, softcap, exact_sinks[2:8] if has_sinks else None)
    results = got, *torch.autograd.grad(got, narrow, gradient), weight.gradient
    wanted = expected, *torch.autograd.grad(expected, [*wide, exact_sinks], gradient.double(), materialize_grads=True)
    for ours, exact in zip(results, wanted, strict=True):
        assert (ours - exact).norm() <= exact.norm() * (1e-5 if dtype == torch.float32 else 2**-7)
    assert len(ready) == has_sinks


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_zeroes_its_share_of_the_weights_and_scales_up_the_rest(device):
    # With equal scores and one-hot values, the output is the matrix of attention weights.
    query, value = torch.zeros(64, 4, 64, device=device), torch.eye(64, device=device)[:, None].repeat(1, 2, 1)
    weights = attend_with_dropout(query, value, value, batch_of((64,), device), None, 0.25, lambda _, head: head)
    kept = (weights * torch.arange(1, 65, device=device)[:, None, None] * 0.75).transpose(0, 1)
    torch.testing.assert_close(kept, (kept > 0).float().tril())
    assert kept.sum().item() / (4 * 64 * 65 / 2) == pytest.approx(0.75, abs=0.02)
    assert not torch.equal(kept[0], kept[1])
