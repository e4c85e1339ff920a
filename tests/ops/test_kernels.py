"""Each kernel, plain and in Triton, against autograd in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from plait.ops import kernels, matmuls
from tests.ops.steps import logits_with_minus_infinity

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
@pytest.mark.parametrize("in_stream", [False, True])
def test_add_and_norm(draw, shape, in_stream):
    # Eighths add up exactly, so it does not matter whether the norm reads the sum before or after its rounding.
    x, update = ((8 * draw(*shape)).round() / 8 for _ in range(2))
    weight, gradient, residual = draw(shape[-1]), draw(*shape), draw(*shape)
    inputs = exact(x + update * in_stream), exact(weight)
    expected = F.rms_norm(inputs[0], shape[-1:], inputs[1], 1e-3)
    total, normed, scale = kernels.add_and_norm(x, update if in_stream else None, weight, 1e-3)
    assert torch.equal(total.double(), inputs[0])
    assert_rounded_once(normed, expected)
    summed = weight.float().clone()
    got = kernels.norm_backward(gradient, residual if in_stream else None, total, weight, scale, summed)
    through, weight_gradient = torch.autograd.grad(expected, inputs, gradient.double())
    assert_rounded_once(got, through + residual * in_stream)
    assert_rounded_once(summed, weight_gradient + weight)


@pytest.mark.parametrize(
    ("glu", "activation"), [(kernels.swiglu, F.silu), (kernels.geglu, partial(F.gelu, approximate="tanh"))]
)
def test_glu(draw, glu, activation):
    gate_up, gradient = draw(37, 106), draw(37, 53)
    wide = exact(gate_up)
    expected = activation(wide[:, :53]) * wide[:, 53:]
    assert_rounded_once(glu(gate_up), expected)
    assert_rounded_once(
        kernels.GLU_BACKWARDS[glu](gradient, gate_up), *torch.autograd.grad(expected, wide, gradient.double())
    )


def test_rotation(draw):
    qkv, gradient, angles = draw(37, 9, 10), draw(37, 9, 10), draw(37, 5).float()
    table, wide = torch.stack((angles.cos(), angles.sin()), 1), exact(qkv)
    turned = torch.complex(wide[:, :7, :5], wide[:, :7, 5:]) * torch.exp(1j * angles.double())[:, None]
    expected = torch.cat((torch.cat((turned.real, turned.imag), 2), wide[:, 7:]), 1)
    assert_rounded_once(torch.cat(kernels.split_and_rotate(qkv, table, 5, 2), 1), expected)
    got = kernels.split_and_rotate_backward(*gradient.split([5, 2, 2], 1), table)
    assert_rounded_once(got, *torch.autograd.grad(expected, wide, gradient.double()))


@pytest.mark.parametrize("vocabulary", [101, 384])
def test_cross_entropy(draw, device, vocabulary):
    logits, targets, weights = (
        5 * draw(37, vocabulary),
        torch.randint(vocabulary, (37,), device=device),
        draw(37).float(),
    )
    wide = exact(logits)
    expected = F.cross_entropy(wide, targets, reduction="none")
    log_total, target_logit = kernels.logit_statistics(logits, targets)
    assert_rounded_once(log_total - target_logit, expected)
    kernels.logits_to_gradient(logits, log_total, targets, weights)
    assert_rounded_once(logits, *torch.autograd.grad(expected, wide, weights.double()))


@pytest.mark.parametrize("vocabulary", [401, 512])
def test_logits_of_minus_infinity_count_for_nothing(device, dtype, vocabulary):
    logits, targets = (tensor.to(device) for tensor in logits_with_minus_infinity(vocabulary, dtype))
    wide = exact(logits[:-1])
    expected = F.cross_entropy(wide, targets[:-1], reduction="none")
    log_total, target_logit = kernels.logit_statistics(logits, targets)
    assert_rounded_once((log_total - target_logit)[:-1], expected)
    assert log_total[-1] == -torch.inf
    kernels.logits_to_gradient(logits, log_total, targets, (log_total > -torch.inf).float())
    assert_rounded_once(logits[:-1], *torch.autograd.grad(expected.sum(), wide))
    assert not logits[-1].any()


def test_products_and_a_weight_gradient_that_is_not_rounded(draw):
    gradient, inputs, total = draw(7, 1100), draw(7, 1001), draw(1100, 1001).float()
    product = gradient.double().T @ inputs.double()
    assert_rounded_once(matmuls.matmul(gradient.T, inputs), product)
    expected = total + product
    matmuls.add_matmul(total, gradient.T, inputs)
    assert_rounded_once(total, expected)
