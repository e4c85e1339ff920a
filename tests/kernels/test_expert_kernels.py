"""The experts' Triton kernels: compiled at the widths of real models, and interpreted at smaller ones."""

import re

import pytest
import torch

from plait.device.comparison import Comparison
from plait.ops import grouped
from plait.ops.expert_checks import KERNELS, MATMULS, expert_calls
from plait.ops.kernel_calls import copy_of
from plait.ops.widths import ExpertShape
from tests.kernels.offline import SHARED_MEMORY
from tests.kernels.test_triton_kernels import tensors_in
from tests.ops.steps import CPU

CLAMPED = grouped.Glu(slope=1.702, offset=1.0, limit=7.0)
REAL = {  # With few experts, since their number only sizes one small vector.
    "qwen3-30b": (ExpertShape(9, 8, 8, 16, 2048, 768, False, grouped.SWIGLU), torch.bfloat16),
    "gpt-oss-ep": (ExpertShape(9, 1, 4, 2, 2880, 2880, True, CLAMPED), torch.float16),
}
SMALL = {
    "aligned": (ExpertShape(350, 2, 2, 4, 512, 128, False, grouped.SWIGLU), torch.bfloat16),
    "odd": (ExpertShape(301, 1, 3, 5, 75, 141, True, CLAMPED), torch.float16),
    "one-expert": (ExpertShape(601, 1, 2, 1, 70, 21, False, grouped.GEGLU), torch.float32),
}
each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=str)


@each_kernel
@pytest.mark.parametrize("run", SMALL)
def test_it_gives_the_plain_results(card, run, kernel):
    for args in expert_calls(kernel, *SMALL[run], CPU):
        ours, plain = copy_of(args), copy_of(args)
        with card.recording() as record:
            results = kernel.fast(*ours)
        assert all(launched.metadata.shared <= SHARED_MEMORY[card.capability] for launched in record.launched)
        for got, expected in zip(tensors_in(results, ours), tensors_in(kernel.plain(*plain), plain), strict=True):
            assert got.dtype == expected.dtype
            assert Comparison(got, expected).error() <= max(
                torch.finfo(got.dtype).eps if got.is_floating_point() else 0, 1e-5
            )


@each_kernel
@pytest.mark.parametrize("run", REAL)
def test_at_real_widths_it_compiles_once_to_wide_loads_and_tensor_cores(card, run, kernel):
    for args in expert_calls(kernel, *REAL[run], CPU):
        rows = len(args[0])
        with card.recording(interpreting=False) as record:
            for count in (rows, 1, 16, 1024):
                kernel.fast(*(it.new_empty(count, *it.shape[1:]) if has_rows(it, rows) else it for it in args))
        (launched,) = {it.hash: it for it in record.launched}.values()
        assert launched.metadata.shared <= SHARED_MEMORY[card.capability]
        if kernel in MATMULS:
            assert ("wgmma" if card.capability == 90 else "mma.sync") in launched.asm["ptx"]
            assert "cp.async" in launched.asm["ptx"]  # The next slices load while these are multiplied.
        else:
            assert not re.findall(r"(ld|st)\.global\S*(?<!\.v\d)\.b(8|16)", launched.asm["ptx"])


def has_rows(arg, rows):
    return isinstance(arg, torch.Tensor) and arg.ndim < 3 and len(arg) == rows


def test_with_no_rows_nothing_changes(card):
    rows, offsets, totals = torch.ones(0, 32).bfloat16(), torch.zeros(3, dtype=torch.int32), torch.ones(2, 32, 32)
    with card.recording():
        assert grouped.grouped_matmul.fast(rows, totals.bfloat16(), offsets, None).shape == (0, 32)
        grouped.add_grouped_products.fast(rows, rows, offsets, totals)
        assert grouped.weighted_glu.fast(rows, torch.ones(0), CLAMPED).shape == (0, 16)
    assert (totals == 1).all()


def test_the_clamps_hide_no_nan(card):
    gate_up = torch.tensor([[torch.nan, 1, 1, torch.nan]])
    with card.recording():
        assert grouped.weighted_glu.fast(gate_up, torch.ones(1), CLAMPED).isnan().all()
