import shutil
from contextlib import suppress

import pytest

from plait.errors import PlaitError
from plait.snapshot.shm_directory import ShmDirectory


def directories_under(top):
    """Those that its folders name, and those of folders that were moved, restored or deleted."""
    directories = {shm.path: shm for shm in map(ShmDirectory.of, {top / "run", *top.iterdir()})}
    for shm in ShmDirectory.all():
        with suppress(PlaitError):
            if (metadata := shm.any_metadata()) and metadata.folder.is_relative_to(top.resolve()):
                directories[shm.path] = shm
    return directories.values()


@pytest.fixture
def run(tmp_path):
    """A run's folder. Whatever it and its siblings leave in RAM is freed afterwards."""
    yield tmp_path / "run"
    for shm in directories_under(tmp_path):
        assert shm.wait_until_idle(60), "a saver is still there"
        shutil.rmtree(shm.path, ignore_errors=True)
