from functools import partial

import pytest
import torch

from plait.model import fp8, kernels
from plait.model.shapes import FP8_ALIGNMENT


def test_each_width_compiles_at_most_twice_however_the_tokens_vary(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _, options: graphs.append(graph) or graph)
    )
    norm = kernels.Fused(kernels.add_and_norm.plain)
    for tokens in (5, 9, 14, 33):
        for x in (torch.randn(tokens, 12), torch.randn(tokens, 3, 8)):
            args = x, torch.randn_like(x), torch.randn(x.shape[-1]), 1e-6
            torch.testing.assert_close(norm.compiled(*args), norm.plain(*args), rtol=0, atol=0)
    assert len(graphs) == 4


@pytest.mark.parametrize(("kernel", "group"), [(kernels.swiglu, 1), (fp8.transpose, FP8_ALIGNMENT)])
def test_an_odd_size_does_not_replace_the_twin_of_the_usual_one(monkeypatch, kernel, group):
    ran = []

    def backend(graph, inputs, options):
        is_static = all(isinstance(given, torch.Tensor) for given in inputs)
        return lambda *args: ran.append(is_static) or graph(*args)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(kernel, "_twins", {})
    for groups in (2048 // group, 3, 5, 2048 // group):
        kernel.compiled(torch.randn(groups, group, 6))
    assert ran[2:] == [False, True]


def test_without_a_compiler_the_plain_kernel_runs_after_a_warning(monkeypatch):
    def no_compiler(graph, inputs, options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    x = torch.randn(5, 8)
    with pytest.warns(UserWarning, match="plain kernels.*Failed to find C compiler"):
        assert torch.equal(kernels.Fused(kernels.swiglu.plain).compiled(x), kernels.swiglu.plain(x))


# Tuning gives large tensors other kernels than small ones, and a second uneven size gives others again.
@pytest.mark.gpu
@pytest.mark.parametrize("width", [576, 4096])
@pytest.mark.parametrize("dtype", [fp8.PRECISE, fp8.WIDE])
def test_at_real_sizes_compiled_casts_give_the_plain_bytes(width, dtype):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    for rows in (8192, 4112, 6000):
        values = torch.randn(rows, width, device="cuda").bfloat16()
        codes, transposed, unit, _ = fp8.Cast.of(values, dtype)
        assert unit == fp8.find_unit.plain(values, dtype)
        expected = fp8.encode.plain(values, dtype, unit).view(torch.uint8)
        assert torch.equal(codes.view(torch.uint8), expected)
        assert torch.equal(transposed.view(torch.uint8), expected.T)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [576, 4096])
def test_at_real_sizes_the_compiled_norm_sums_every_row_once(width):
    for rows in (8192, 4099, 6001):
        x, gradient, residual = torch.randn(3, rows, width, device="cuda").bfloat16()
        weight = torch.randn_like(x[0])
        args = gradient, residual, x, weight, kernels.add_and_norm(x, None, weight, 1e-5)[2]
        got, expected = kernels.norm_backward(*args), kernels.norm_backward.plain(*args)
        torch.testing.assert_close(got[0], expected[0], rtol=2**-7, atol=2e-5)
        torch.testing.assert_close(got[1], expected[1], rtol=1e-5, atol=5e-3)  # A row adds about 1.
