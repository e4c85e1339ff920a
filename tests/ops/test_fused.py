from collections import Counter
from functools import partial

import pytest
import torch

from plait.device import fast_paths
from plait.ops import fp8, kernels
from plait.ops.fused import Fused
from tests.ops.chats import packed_chats
from tests.ops.steps import SmallDecoder


@pytest.fixture
def graphs(monkeypatch):
    """Lists the first inputs of each graph that torch traces, and runs the graph as it is."""
    traced = []

    def backend(graph, inputs, options):
        traced.append([given.shape for given in inputs if isinstance(given, torch.Tensor)])
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    for kernel in (*vars(kernels).values(), *vars(fp8).values()):
        if isinstance(kernel, Fused):
            monkeypatch.setattr(kernel, "_variants", {})
    return traced


def assert_same(kernel, *args):
    torch.testing.assert_close(kernel.compiled(*args), kernel.plain(*args), rtol=0, atol=0)


def test_no_number_of_rows_compiles_again_and_the_first_leaves_no_mark(graphs):
    for rows in (12, 5, 1024, 2048, 3072, 9000, 2):
        assert_same(kernels.add_and_norm, torch.randn(rows, 12), torch.randn(rows, 12), torch.randn(12), 1e-6)
    assert graphs == [[(8192, 12), (8192, 12), (12,)]]


def test_sizes_past_a_limit_of_the_first_code_share_the_second(graphs):
    kernel = Fused(lambda x: x * 2 if len(x) > 8 else x * 3)
    for rows in (9, 4, 10, 5, 6):
        assert_same(kernel, torch.randn(rows, 4))
    assert len(graphs) == 2


def test_each_layout_and_missing_argument_compiles_once(graphs):
    for rows in (6, 7):
        fused = torch.randn(rows, 7, 8)
        for x in (fused[:, :3], fused[:, 3:6], fused[:, :3].contiguous()):
            for update in (None, torch.randn(rows, 3, 8)):
                assert_same(kernels.add_and_norm, x, update, torch.randn(8), 1e-6)
    assert len(graphs) == 4


def test_what_does_not_change_the_kernel_does_not_compile_again(graphs):
    for rows in (6, 7):
        x = torch.randn(rows, 1, 8)
        odd_stride, transposed = x.as_strided(x.shape, (8, 8 * rows, 1)), torch.randn(8, 1, rows).permute(2, 1, 0)
        for given in (x, odd_stride, transposed, x[:1].expand_as(x), x[2:], x.clone().requires_grad_()):
            for grad_mode in (True, False):
                with torch.set_grad_enabled(grad_mode):
                    got = kernels.swiglu.compiled(given)
                torch.testing.assert_close(got, kernels.swiglu.plain(given.detach()))
    assert len(graphs) == 1


def test_matrices_of_every_size_share_the_casts(graphs, monkeypatch):
    monkeypatch.setattr(Fused, "__call__", Fused.compiled)
    for shape in ((32, 48), (37, 53), (64, 64)):
        for dtype in (fp8.PRECISE, fp8.WIDE):
            cast = fp8.Cast.of(torch.randn(shape).bfloat16(), dtype)
            assert torch.equal(cast.codes.float(), cast.transposed.float().T)
    assert len(graphs) == 2 + 2 + 1


def test_200_steps_of_packed_chats_compile_each_kernel_at_most_twice(graphs, monkeypatch, tmp_path):
    compiles, rows = Counter(), set()

    def counted(kernel, *args):
        before, results = len(graphs), kernel.compiled(*args)
        compiles[kernel] += len(graphs) - before
        rows.add(len(args[0]))
        return results

    monkeypatch.setattr(Fused, "__call__", counted)
    small = SmallDecoder("llama", torch.bfloat16, 512, fp8=True, vocab_size=512, num_hidden_layers=1)
    for step, batch in enumerate(packed_chats(tmp_path, 512, steps=200)):
        small.train(batch)
        if step % 50 == 0:
            small.evaluate(batch)
    assert len(rows) > 100
    assert len(compiles) == 11
    assert set(compiles.values()) == {1, 2}


def test_a_kernel_that_works_in_place_does_so_on_any_strides(graphs):
    logits, others = torch.randn(9, 5).T, (torch.randn(5), torch.arange(5), torch.randn(5))
    expected = logits.clone()
    kernels.logits_to_gradient.plain(expected, *others)
    kernels.logits_to_gradient.compiled(logits, *others)
    torch.testing.assert_close(logits, expected)


class OnGpu(torch.Tensor):
    is_cuda = True


def test_a_call_is_compiled_only_on_a_gpu_and_while_its_switch_is_on(monkeypatch):
    monkeypatch.setattr(fast_paths, "_turned_off", set())
    monkeypatch.setattr(Fused, "compiled", lambda *_: None)
    x = torch.randn(5, 8)
    assert kernels.swiglu(x.as_subclass(OnGpu)) is None
    assert torch.equal(kernels.swiglu(x), kernels.swiglu.plain(x))
    fast_paths.turn_off("swiglu")
    assert torch.equal(kernels.swiglu(x.as_subclass(OnGpu)), kernels.swiglu.plain(x))


def test_without_a_compiler_the_compiled_form_raises_and_a_call_warns_and_runs_the_plain_one(monkeypatch):
    def no_compiler(graph, inputs, options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(fast_paths, "_turned_off", set())
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    kernel, x = Fused(kernels.swiglu.plain), torch.randn(5, 8)
    with pytest.raises(RuntimeError, match="Failed to find C compiler"):
        kernel.compiled(x)
    with pytest.warns(UserWarning, match="plain kernels.*Failed to find C compiler"):
        assert torch.equal(kernel(x.as_subclass(OnGpu)), kernel.plain(x))
    assert not fast_paths.is_on("swiglu")


@pytest.mark.gpu(real=True)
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


@pytest.mark.gpu(real=True)
@pytest.mark.parametrize("width", [576, 4096])
def test_at_real_sizes_the_compiled_norm_sums_every_row_once(width):
    for rows in (8192, 4099, 6001):
        x, gradient, residual = torch.randn(3, rows, width, device="cuda").bfloat16()
        weight = torch.randn_like(x[0])
        args = gradient, residual, x, weight, kernels.add_and_norm(x, None, weight, 1e-5)[2]
        got, expected = kernels.norm_backward(*args), kernels.norm_backward.plain(*args)
        torch.testing.assert_close(got[0], expected[0], rtol=2**-7, atol=2e-5)
        torch.testing.assert_close(got[1], expected[1], rtol=1e-5, atol=5e-3)  # A row adds about 1.
