"""What a run's checkpoints take over from the model that it started from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from plait.errors import Notify
from plait.model.source import description_files
from plait.parallel.group import Group
from plait.train.job import Job


@contextmanager
def model_files(job: Job, peers: Group, notify: Notify) -> Iterator[dict[str, Path]]:
    """The files for every save. A collective."""
    yield description_files(job.data.description)
