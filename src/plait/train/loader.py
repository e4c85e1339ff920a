"""Dealing a step's samples out to the data ranks and their micro-batches."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from plait.data.batch import shifted_labels
from plait.data.documents import IGNORED
from plait.data.samples import Sample, Samples
from plait.layout.degrees import DATA_AXES, Layout, deal, split


class Batch(NamedTuple):
    micro_batches: list[dict[int, Sample]]  # This rank's.
    tokens: int  # Over all ranks, as is the next.
    targets: int


class Feed:
    def __init__(self, samples: Samples, layout: Layout, rank: int, micro_batch_size: int) -> None:
        self.samples, self._micro_batch_size = samples, micro_batch_size
        self._ranks, self._index = layout.size(*DATA_AXES), layout.index(rank, *DATA_AXES)
        self._reader = ThreadPoolExecutor(1, "plait-feed")
        self._ahead: dict[range, Future[Batch]] = {}

    def take(self, numbers: range) -> Batch:
        """The batch of these samples. Meanwhile the one that is likely to follow is read."""
        ready = self._ahead.pop(numbers, None)
        batch = ready.result() if ready else self._read(numbers)
        following = range(numbers.stop, numbers.stop + len(numbers))
        self._ahead = {following: self._reader.submit(self._read, following)}
        return batch

    def _read(self, numbers: range) -> Batch:
        # Every rank reads the whole batch: counting its targets here saves a collective before the first forward pass.
        samples = {number: self.samples[number] for number in numbers}
        share = split(len(numbers), self._ranks)[self._index]
        mine = numbers[share.start : share.stop]
        # A rank with fewer samples still runs as many micro-batches, so that all replicas follow one schedule.
        _, count = deal(len(numbers), self._ranks, self._micro_batch_size)
        return Batch(
            [{mine[place]: samples[mine[place]] for place in part} for part in split(len(mine), count)],
            tokens=sum(len(sample.input_ids) for sample in samples.values()),
            targets=sum(int((shifted_labels(sample) != IGNORED).sum()) for sample in samples.values()),
        )
