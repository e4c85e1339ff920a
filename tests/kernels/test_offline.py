"""The offline card notices what the other tests rely on it to notice."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def copy_block(source, target):
    tl.store(target + tl.arange(0, 16), tl.load(source + tl.arange(0, 16)))


def test_every_launchs_bytes_are_counted_and_an_element_never_written_shows(card):
    with card.recording() as record:
        target = torch.empty(17)
        for _ in range(2):
            copy_block[(1,)](torch.ones(16), target)
    assert record.bytes_moved == 2 * 128
    assert target.nansum() == 16
    assert target[16].isnan()


def test_an_address_outside_the_tensors_fails(card):
    with card.recording(), pytest.raises(triton.runtime.errors.InterpreterError, match="outside every tensor"):
        copy_block[(1,)](torch.ones(16), torch.empty(15))
