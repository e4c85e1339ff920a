import shutil
from contextlib import suppress

import pytest

from plait.errors import PlaitError
from plait.snapshot.shm_directory import ShmDirectory


def areas_under(top):
    """Those that its folders name, and those of folders that were moved, restored or deleted."""
    areas = {area.path: area for area in map(ShmDirectory.of, {top / "run", *top.iterdir()})}
    for area in ShmDirectory.all():
        with suppress(PlaitError):
            if (origin := area.any_origin()) and origin.folder.is_relative_to(top.resolve()):
                areas[area.path] = area
    return areas.values()


@pytest.fixture
def run(tmp_path):
    """A run's folder. Whatever it and its siblings leave in RAM is freed afterwards."""
    yield tmp_path / "run"
    for area in areas_under(tmp_path):
        assert area.wait_until_idle(60), "a saver is still there"
        shutil.rmtree(area.path, ignore_errors=True)
