"""Merging the ranks' pieces into whole tensors, streamed into their files.

Each file has one writer, so no disk need be shared. The work goes in rounds: every writer gathers its next few
segments from those who hold them, while a thread of its own writes out those of the round before.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from plait.checkpoint import compress
from plait.checkpoint.blocks import BlockWriter
from plait.checkpoint.catalog import Folder
from plait.checkpoint.contents import Holdings, Item, PlannedFile
from plait.checkpoint.manifest import ITEM_SIZES, StoredFile
from plait.checkpoint.owned import Owned, held, whole, within
from plait.checkpoint.read import SEGMENT
from plait.checkpoint.tensor_file import DTYPES, bytes_of, scratch, staged
from plait.layout.shard_map import Extent
from plait.parallel.group import Group

_ROUND_BYTES = 16 << 20


class Segment(NamedTuple):
    file: PlannedFile
    item: Item
    start: int
    stop: int


class Sources:
    """The pieces that this process holds, by tensor. A frozen tensor or an extra has just the row "master"."""

    def __init__(self, owned: Iterable[Owned], extras: Mapping[str, Tensor]) -> None:
        self.pieces: dict[str, list[tuple[Extent, Mapping[str, Tensor]]]] = defaultdict(list)
        for share in owned:
            for extent in share.extents:
                self.pieces[extent.name].append((extent, share.rows))
            for extent in share.frozen_extents:
                self.pieces[extent.name].append((extent, {"master": share.frozen}))
        for name, tensor in extras.items():
            self.pieces[name].append((whole(name, tensor.numel()), {"master": tensor.detach().contiguous().view(-1)}))

    @property
    def extents(self) -> list[Extent]:
        return [extent for pieces in self.pieces.values() for extent, _ in pieces]

    def of(self, segment: Segment) -> Iterator[tuple[Extent, Tensor]]:
        """My parts of a segment, on the CPU and in the stored dtype."""
        item = segment.item
        for extent, rows in self.pieces.get(item.name, ()):
            for piece in extent.clip(segment.start, segment.stop):
                yield piece, staged(held(rows[item.row], piece), DTYPES[item.entry.dtype])


def write_files(
    folder: Folder, files: list[PlannedFile], sources: Sources, holdings: Holdings, peers: Group
) -> dict[str, StoredFile]:
    """Write and sync this process's files. If that fails, it still serves the others to the end before it raises."""
    by_writer: list[list[PlannedFile]] = [[] for _ in range(peers.size)]
    # The smallest comes last, since its sync is the one that no writing hides.
    for file in sorted(files, key=lambda file: -sum(item.entry.nbytes for item in file.items)):
        by_writer[file.writer].append(file)
    output = _Output(folder)
    try:
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(output.write, [])
            for batches in zip_longest(*map(_batches, by_writer), fillvalue=[]):
                gathered = _gather(batches, sources, holdings, peers)
                writing.result()
                writing = thread.submit(output.write, gathered)
            writing.result()
        return output.finish()
    finally:
        output.close()


def _batches(files: list[PlannedFile]) -> Iterator[list[Segment]]:
    batch, size = [], 0
    for file in files:
        for item in file.items:
            for start in range(0, max(1, item.entry.numel), SEGMENT):
                batch.append(Segment(file, item, start, min(start + SEGMENT, item.entry.numel)))
                size += (batch[-1].stop - start) * ITEM_SIZES[item.entry.dtype]
                if size >= _ROUND_BYTES:
                    yield batch
                    batch, size = [], 0
    yield batch


def _gather(
    batches: Iterable[list[Segment]], sources: Sources, holdings: Holdings, peers: Group
) -> list[tuple[Segment, Tensor]]:
    """One round: send my pieces of the others' segments, and put together my own."""
    sends, receives, scattered, gathered = [], [], [], []
    for writer, batch in enumerate(batches):
        for segment in batch:
            mine = list(sources.of(segment))
            if writer != peers.index:
                sends += [(writer, values.view(torch.uint8)) for _, values in mine]
            elif len(mine) == 1 and mine[0][0].size == segment.stop - segment.start:
                gathered.append((segment, mine[0][1]))  # It is all here already, so it needs no copy.
            else:
                span = scratch(segment.stop - segment.start, DTYPES[segment.item.entry.dtype])
                gathered.append((segment, span))
                scattered += [(within(span, segment.start, piece), values) for piece, values in mine]
                for holder, piece in _pieces_elsewhere(segment, holdings, peers.index):
                    place = within(span, segment.start, piece)
                    landing = place[0] if piece.rows == 1 else scratch(piece.size, span.dtype)
                    receives.append((holder, landing.view(torch.uint8)))
                    if piece.rows > 1:
                        scattered.append((place, landing))
    peers.exchange(sends, receives)
    for place, values in scattered:
        place.copy_(values.view(place.shape))
    return gathered


def _pieces_elsewhere(segment: Segment, holdings: Holdings, me: int) -> Iterator[tuple[int, Extent]]:
    for holder, extent in holdings.get(segment.item.name, ()):
        if holder != me:
            yield from ((holder, piece) for piece in extent.clip(segment.start, segment.stop))


class _Output:
    """A writer's files, each written while the one before is synced. After a failure it drops what it is given."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, BlockWriter] = {}
        self._syncer = ThreadPoolExecutor(1)
        self._syncs: dict[str, Future[StoredFile]] = {}
        self._failure: OSError | None = None

    def write(self, segments: list[tuple[Segment, Tensor]]) -> None:
        if self._failure:
            return
        try:
            for segment, values in segments:
                encoding = segment.item.entry.encoding
                data = bytes_of(compress.encode(values, encoding) if encoding and len(values) else values)
                self._open(segment.file).write(data)
        except OSError as error:
            self._failure = error

    def finish(self) -> dict[str, StoredFile]:
        if self._failure:
            raise self._failure
        self._sync_written()
        return {name: sync.result() for name, sync in self._syncs.items()}

    def close(self) -> None:
        self._syncer.shutdown(cancel_futures=True)
        for name, file in self._files.items():
            if (sync := self._syncs.get(name)) is None or sync.cancelled() or sync.exception():
                file.abandon()

    def _open(self, file: PlannedFile) -> BlockWriter:
        if file.name not in self._files:
            self._sync_written()
            self._files[file.name] = BlockWriter(self._folder.store, self._folder.path(file.name))
            self._files[file.name].write(memoryview(file.header))
        return self._files[file.name]

    def _sync_written(self) -> None:
        for name in self._files.keys() - self._syncs.keys():
            self._syncs[name] = self._syncer.submit(self._files[name].finish)
