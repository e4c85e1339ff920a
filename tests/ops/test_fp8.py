import pytest
import torch

from plait.ops import fp8
from plait.ops.matmuls import Kept

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZES = [(37, 53, 21), (64, 32, 48)]


def operands(tokens, inputs, outputs, device, sizes=(3.0, 0.02, 1e-6)):
    torch.manual_seed(0)
    shapes = (tokens, inputs), (outputs, inputs), (tokens, outputs)
    return [(size * torch.randn(shape, device=device)).bfloat16() for size, shape in zip(sizes, shapes, strict=True)]


def products(x, weight, gradient):
    matmuls, total = fp8.Fp8Matmuls(), torch.zeros_like(weight, dtype=torch.float32)
    (output, kept), prepared = matmuls.forward(x, weight), matmuls.prepare(gradient)
    for inputs in (kept, Kept(x)):
        matmuls.add_weight_gradient(total, prepared, inputs)
    return output, matmuls.input_gradient(prepared, weight), total / 2


def assert_near(got, x, weight, gradient, tolerance):
    x, weight, gradient = x.double(), weight.double(), gradient.double()
    for ours, exact in zip(got, (x @ weight.T, gradient @ weight, gradient.T @ x), strict=True):
        assert (ours - exact).norm() / exact.norm() < tolerance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("sizes", SIZES)
def test_the_products_err_only_by_the_rounding_of_their_operands(device, sizes):
    given = operands(*sizes, device)
    assert_near(products(*given), *given, 2**-3.5)
    # With two bits of mantissa nothing is left to round, except the result.
    coarse = [(values.view(torch.int16) & -32).view(torch.bfloat16) for values in given]
    assert_near(products(*coarse), *coarse, 2**-8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [fp8.PRECISE, fp8.WIDE])
def test_a_value_rounds_alike_whatever_shares_its_scale(device, dtype):
    values = (1 + 7 * torch.rand(16, 16, device=device)).bfloat16()

    def rounded(largest):
        codes, transposed, unit, _ = fp8.Cast.of(torch.cat((values, torch.full_like(values, largest))), dtype)
        assert torch.equal(codes.float(), transposed.float().T)
        assert (codes.float()[-1, 0] * unit).item() == pytest.approx(largest, rel=0.13)
        return codes.float()[:16] * unit

    assert all(torch.equal(rounded(0), rounded(largest)) for largest in (9, 448, 450, -1000))


@pytest.mark.parametrize("device", DEVICES)
def test_zeros_stay_zeros_and_an_overflow_is_not_hidden(device):
    assert not any(product.any() for product in products(*operands(5, 7, 3, device, sizes=(0, 0, 0))))
    for bad in (torch.inf, torch.nan):
        x, weight, gradient = operands(5, 7, 3, device)
        x[1, 2] = gradient[3, 1] = bad
        assert not any(product.isfinite().all() for product in products(x, weight, gradient))


@pytest.mark.parametrize("sizes", SIZES)
def test_the_gpu_path_passes_torchs_checks_of_sizes_and_strides(sizes):
    x, weight, gradient = operands(*sizes, "meta")  # torch holds such tensors to CUDA's rules.
    assert [product.shape for product in products(x, weight, gradient)] == [gradient.shape, x.shape, weight.shape]
