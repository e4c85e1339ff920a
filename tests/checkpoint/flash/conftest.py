import shutil

import pytest

from plait.checkpoint.flash.area import Area


@pytest.fixture
def run(tmp_path):
    """A run's folder. Whatever it and its siblings leave in RAM is freed afterwards."""
    yield tmp_path / "run"
    for area in map(Area.of, {tmp_path / "run", *tmp_path.iterdir()}):
        assert area.wait_until_idle(60), "a saver is still there"
        shutil.rmtree(area.path, ignore_errors=True)
