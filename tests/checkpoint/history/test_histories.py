"""No history loses the newest good state, or takes another run's."""

import gc

import pytest

from tests.checkpoint.history.histories import World

SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(3, 100))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_history(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # It would take most of the time.
    world = World(tmp_path, seed)
    try:
        world.play(30)
    finally:
        print("\n".join(world.log))
