"""Cuts and token counts that a GPU's fast matmuls take."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plait.data.batch import MicroBatch
from plait.data.samples import Sample
from plait.layout.alignment import token_multiple
from plait.layout.degrees import Layout, aligned_split


@pytest.mark.parametrize(
    ("width", "parts", "sizes"),
    [
        (14336, 3, [4736, 4800, 4800]),
        (151936, 3, [50624, 50624, 50688]),
        (14336, 8, [1792] * 8),
        (50257, 2, [25152, 25105]),
        (53, 3, [17, 18, 18]),
    ],
)
def test_widths_are_cut_at_round_places(width, parts, sizes):
    assert [len(cut) for cut in aligned_split(width, parts)] == sizes


@given(st.integers(1, 16), st.integers(0, 300_000))
def test_cuts_cover_the_width_and_stay_nearly_equal(parts, extra):
    width = parts + extra
    cuts = aligned_split(width, parts)
    assert [cut.start for cut in cuts] + [width] == [0] + [cut.stop for cut in cuts]
    assert all(cuts)
    assert max(map(len, cuts)) <= 1.25 * width / parts + 1
    assert width < 64 * parts or all(cut.start % 16 == 0 for cut in cuts)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 47, 96, 1001])
def test_each_rank_of_a_gpu_multiplies_tokens_in_sixteens(length):
    ids = np.arange(length)
    sample = Sample(ids, np.where(ids % 3 == 0, ids, -100), (length,))
    multiple = token_multiple(Layout(tp=3, sep=2), "cuda", fp8=False)
    batch = MicroBatch.pack({0: sample}, torch.device("cuda", 0), multiple, (0, 2))
    assert len(batch.input_ids) % (3 * 2 * 16) == 0
    assert len(batch.target_rows) % 16 == 0
    targets = batch.targets[batch.segment]
    assert (targets[batch.target_rows] != -100).sum().item() == (targets != -100).sum().item()
