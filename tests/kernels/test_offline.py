"""The offline card notices what the other tests rely on it to notice."""

import pytest
import torch
import triton
import triton.language as tl

from plait.ops.fused import Fused
from tests.kernels.interpreter import interpret


@Fused
def over_the_total(x):
    return x / x.sum(-1).sum()


def test_a_second_pass_over_memory_is_counted(card):
    x = torch.rand(16, 512)
    with card.recording() as record:
        torch.testing.assert_close(over_the_total.compiled(x), over_the_total.plain(x))
    assert record.bytes_moved == pytest.approx(3 * x.nbytes, rel=0.01)


@Fused
def by_size(x):
    return x * 2 if len(x) > 8 else x * 3


def test_a_second_compile_is_counted(card):
    with card.recording(launching=False) as record:
        for rows in (9, 10, 4, 5):
            by_size.compiled(torch.rand(rows, 32))
    assert record.compiles == 2


@triton.jit
def copy_block(source, target):
    tl.store(target + tl.arange(0, 16), tl.load(source + tl.arange(0, 16)))


def test_an_address_outside_the_tensors_fails():
    assert interpret(copy_block, (1,), {"source": torch.ones(16), "target": torch.empty(16)}) == 128
    with pytest.raises(triton.runtime.errors.InterpreterError, match="outside every tensor"):
        interpret(copy_block, (1,), {"source": torch.ones(16), "target": torch.empty(15)})
