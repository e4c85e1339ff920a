import pytest
import torch

from plait.ops.dropout import dropout, feature_keys, token_keys

CPU = torch.device("cpu")


def mask(rate, name="q_proj", origin=(0, 0), seed=0):
    keys = token_keys(seed, [origin], [1000], CPU), feature_keys(seed, name, range(1000), CPU)
    return dropout(torch.ones(1000, 1000), *keys, rate)


@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_it_drops_at_its_rate_in_every_row_and_column_and_keeps_the_mean(rate):
    dropped, error = mask(rate), (rate * (1 - rate) / 1000) ** 0.5
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    for dim in (0, 1):
        shares = (dropped == 0).float().mean(dim)
        assert shares.mean().item() == pytest.approx(rate, abs=5 * error / 1000**0.5)
        assert shares.std().item() == pytest.approx(error, rel=0.1)


def test_masks_are_independent():
    signs, *others = (mask(0.5, **it) - 1 for it in ({}, {"name": "v_proj"}, {"origin": (1, 0)}, {"seed": 1}))
    # The keys of a rectangle's four corners cancel, so a weak hash would show in their product.
    corners = signs[1:, :-1] * signs[:-1, 1:] * signs[1:, 1:]
    products = [*(signs * other for other in others), signs[1:] * signs[:-1], signs[:-1, :-1] * corners]
    assert max(abs(it.mean()) for it in products) < 5e-3
