from functools import partial

import pytest
import torch

from plait.model import kernels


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


def test_an_odd_size_does_not_replace_the_twin_of_the_usual_one(monkeypatch):
    ran = []

    def backend(graph, inputs, options):
        is_static = all(isinstance(given, torch.Tensor) for given in inputs)
        return lambda *args: ran.append(is_static) or graph(*args)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    swiglu = kernels.Fused(kernels.swiglu.plain)
    for tokens in (2048, 3, 5, 2048):
        swiglu.compiled(torch.randn(tokens, 6))
    assert ran[2:] == [False, True]


def test_without_a_compiler_the_plain_kernel_runs_after_a_warning(monkeypatch):
    def no_compiler(graph, inputs, options):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=no_compiler))
    x = torch.randn(5, 8)
    with pytest.warns(UserWarning, match="plain kernels.*Failed to find C compiler"):
        assert torch.equal(kernels.Fused(kernels.swiglu.plain).compiled(x), kernels.swiglu.plain(x))
