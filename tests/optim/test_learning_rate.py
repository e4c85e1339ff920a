import pytest
import torch
from transformers import get_scheduler

from plait.optim.learning_rate import rate_factor


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 6}),
    ],
)
@pytest.mark.parametrize("warmup", [0, 4])
def test_schedules_are_those_of_transformers(ours, theirs, options, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (expected,) = get_scheduler(theirs, optimizer, warmup, 20, options).lr_lambdas
    assert [rate_factor(ours, n, 20, warmup, 6, 0) for n in range(20)] == pytest.approx(list(map(expected, range(20))))


def test_the_fall_ends_at_the_floor():
    assert [rate_factor("cosine", done, 10, 0, None, 0.1) for done in (0, 5, 10)] == pytest.approx([1, 0.55, 0.1])
