"""Each kernel, plain and compiled, against autograd in float64."""

import pytest
import torch
import torch.nn.functional as F

from plait.model import kernels

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
pytestmark = [
    pytest.mark.parametrize("device", DEVICES),
    pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16]),
]


@pytest.fixture
def draw(device, dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


def exact(tensor):
    return tensor.double().requires_grad_()


def assert_rounded_once(got, expected):
    relative = 2**-8 if got.dtype == torch.bfloat16 else 1e-5
    torch.testing.assert_close(got.double(), expected.detach(), rtol=relative, atol=2e-5)


@pytest.mark.parametrize("shape", [(37, 53), (19, 3, 10)])
def test_rms_norm(draw, shape):
    x, weight, gradient = draw(*shape), draw(shape[-1]), draw(*shape)
    inputs = exact(x), exact(weight)
    expected = F.rms_norm(inputs[0], shape[-1:], inputs[1], 1e-3)
    normed, scale = kernels.rms_norm(x, weight, 1e-3)
    assert_rounded_once(normed, expected)
    got = kernels.rms_norm_backward(gradient, x, weight, scale)
    for pair in zip(got, torch.autograd.grad(expected, inputs, gradient.double()), strict=True):
        assert_rounded_once(*pair)


def test_swiglu(draw):
    gate_up, gradient = draw(37, 106), draw(37, 53)
    wide = exact(gate_up)
    expected = F.silu(wide[:, :53]) * wide[:, 53:]
    assert_rounded_once(kernels.swiglu(gate_up), expected)
    assert_rounded_once(
        kernels.swiglu_backward(gradient, gate_up), *torch.autograd.grad(expected, wide, gradient.double())
    )


def test_rotation(draw):
    qkv, gradient, angles = draw(37, 9, 10), draw(37, 9, 10), draw(37, 5).float()
    table, wide = torch.stack((angles.cos(), angles.sin()), 1), exact(qkv)
    turned = torch.complex(wide[:, :7, :5], wide[:, :7, 5:]) * torch.exp(1j * angles.double())[:, None]
    expected = torch.cat((torch.cat((turned.real, turned.imag), 2), wide[:, 7:]), 1)
    assert_rounded_once(torch.cat(kernels.split_and_rotate(qkv, table, 5, 2), 1), expected)
    got = kernels.split_and_rotate_backward(*gradient.split([5, 2, 2], 1), table)
    assert_rounded_once(got, *torch.autograd.grad(expected, wide, gradient.double()))


def test_cross_entropy(draw, device):
    logits, targets, weights = 5 * draw(37, 101), torch.randint(101, (37,), device=device), draw(37).float()
    wide = exact(logits)
    expected = F.cross_entropy(wide, targets, reduction="none")
    log_total, target_logit = kernels.logit_statistics(logits, targets)
    assert_rounded_once(log_total - target_logit, expected)
    kernels.logits_to_gradient(logits, log_total, targets, weights)
    assert_rounded_once(logits, *torch.autograd.grad(expected, wide, weights.double()))


def test_a_weight_gradient_is_added_without_rounding_to_the_runs_precision(draw):
    gradient, inputs, total = draw(37, 24), draw(37, 40), draw(24, 40).float()
    expected = total.double() + gradient.double().T @ inputs.double()
    kernels.add_matmul(total, gradient.T, inputs)
    assert_rounded_once(total, expected)
