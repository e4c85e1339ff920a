"""What the interpreter cannot show of the Triton kernels: races, faults of the assembler, and huge tensors."""

import pytest
import torch

from plait.ops import fp8, kernels
from tests.ops.steps import every_bf16_up_to

pytestmark = pytest.mark.gpu(real=True)


@pytest.mark.parametrize("dtype", [fp8.PRECISE, fp8.WIDE])
def test_casts_give_the_plain_bytes(dtype):
    drawn = [torch.randn(shape, device="cuda").bfloat16() for shape in [(8192, 576), (4112, 4096), (6001, 1003)]]
    for values in (*drawn, *(every_bf16_up_to(largest).cuda() for largest in (448, 57344))):
        for got, expected in zip(fp8.cast.fast(values, dtype, 16), fp8.cast.plain(values, dtype, 16), strict=True):
            assert torch.equal(got.float(), expected.float())


@pytest.mark.parametrize("width", [576, 4096])
def test_the_norm_sums_every_row_once_and_always_in_the_same_order(width):
    for rows in (8192, 4099, 6001):
        x, gradient, residual = torch.randn(3, rows, width, device="cuda").bfloat16()
        weight, sums = torch.randn_like(x[0]), torch.zeros(3, width, device="cuda")
        args = gradient, residual, x, weight, kernels.add_and_norm(x, None, weight, 1e-5)[2]
        got, again = (kernels.norm_backward.fast(*args, total) for total in sums[:2])
        torch.testing.assert_close(got, kernels.norm_backward.plain(*args, sums[2]), rtol=2**-7, atol=2e-5)
        torch.testing.assert_close(sums[0], sums[2], rtol=1e-5, atol=5e-3)  # A row adds about 1.
        assert torch.equal(got, again)
        assert torch.equal(sums[0], sums[1])


def test_rows_past_two_to_the_31_elements_are_like_any_other():
    x = torch.randn(16, 4096, device="cuda").bfloat16()
    table, columns = torch.randn(16, 2, 64, device="cuda"), torch.arange(16, device="cuda")
    calls = [
        (kernels.swiglu, x),
        (kernels.swiglu_backward, x[:, :2048].contiguous(), x),
        (lambda x: kernels.add_and_norm(x, None, x[0], 1e-5)[1], x),
        (lambda *args: kernels.split_and_rotate(*args, 16, 8)[0], x.view(16, 32, 128), table),
        (lambda *args: kernels.logit_statistics(*args)[0], x, columns),
        (lambda x: fp8.Cast.of(x, fp8.PRECISE).transposed.view(torch.uint8).T, x),
    ]
    for call, *args in calls:
        repeated = (arg.expand(2**15 + 1, *arg.shape).flatten(0, 1) for arg in args)
        assert torch.equal(call(*repeated)[-16:], call(*args))
