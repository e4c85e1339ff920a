"""No history loses the newest good state, or takes another run's."""

import pytest

from tests.checkpoint.history.histories import World
from tests.sweeps import sweep

SEEDS = [*range(3), *map(sweep, range(3, 100))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_history(tmp_path, seed):
    world = World(tmp_path, seed)
    try:
        world.play(30)
    finally:
        print("\n".join(world.log))
