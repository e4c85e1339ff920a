"""Finding the pattern in a rearranged tensor, and cutting it anywhere."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plait.checkpoint.format.regions import find_regions


@st.composite
def rearrangements(draw):
    """For each stored element, its place in the model's tensor, of which some parts are taken and transposed."""
    shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    places = torch.arange(int(np.prod(shape))).view(shape)
    parts = places.chunk(draw(st.integers(1, 3)), dim=draw(st.integers(0, len(shape) - 1)))
    taken = draw(st.permutations(parts))[: draw(st.integers(1, len(parts)))]
    return torch.cat([part.permute(draw(st.permutations(range(len(shape))))).flatten() for part in taken]).numpy()


def pairs(regions):
    numbers = torch.arange(3000)
    sides = ([it.view(side, numbers, 0).flatten().tolist() for side in ("stored", "model")] for it in regions)
    return sorted(pair for stored, model in sides for pair in zip(stored, model, strict=True))


@given(rearrangements(), st.integers(1, 3), st.integers(0, 60), st.integers(0, 60))
def test_regions_pair_the_same_elements_however_they_are_clipped(model, step, start, length):
    stored = step * np.arange(len(model))
    regions, expected = find_regions("x", stored, model), list(zip(stored.tolist(), model.tolist(), strict=True))
    assert pairs(regions) == expected
    rows = [(3 * first + at, 3 * second + at) for first, second in expected for at in range(3)]
    assert pairs([region.of_rows(3) for region in regions]) == rows
    for number, side in enumerate(("stored", "model")):
        clipped = [part for region in regions for part in region.clip(side, start, start + length)]
        assert pairs(clipped) == [pair for pair in expected if start <= pair[number] < start + length]


def test_a_transposed_stack_is_one_region_and_a_shuffle_is_refused():
    (region,) = find_regions("x", np.arange(6000), np.arange(6000).reshape(10, 20, 30).transpose(0, 2, 1).ravel())
    assert (region.shape, region.model.strides) == ((10, 30, 20), (600, 1, 30))
    with pytest.raises(ValueError, match="no regular order"):
        find_regions("x", np.arange(6000), np.random.default_rng(0).permutation(6000))
