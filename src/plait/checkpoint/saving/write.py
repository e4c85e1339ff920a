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

from plait.checkpoint.catalog import Folder
from plait.checkpoint.format import compress
from plait.checkpoint.format.blocks import BlockWriter
from plait.checkpoint.format.contents import MOMENTS, Holdings, Item, PlannedFile
from plait.checkpoint.format.manifest import ITEM_SIZES, StoredFile
from plait.checkpoint.format.regions import Region, joint_span
from plait.checkpoint.format.tensor_file import DTYPES, bytes_of, scratch, staged
from plait.checkpoint.loading.read import SEGMENT
from plait.layout.shard_map import Extent
from plait.parallel.group import Group
from plait.state.owned import Owned, held, whole, within

_ROUND_BYTES = 16 << 20
_MOST_GATHERED = 4  # Elements for each one that is stored.


class Need(NamedTuple):
    """A range of one of the model's tensors, and the regions in it that go into a segment."""

    name: str
    span: range
    regions: list[Region]


class Segment(NamedTuple):
    file: PlannedFile
    item: Item
    start: int
    stop: int
    needs: list[Need]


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

    def of(self, name: str, span: range, row: str, dtype: torch.dtype) -> Iterator[tuple[Extent, Tensor]]:
        """My parts of a range, on the CPU. What does not train has no moments, and is its own average."""
        for extent, rows in self.pieces.get(name, ()):
            for piece in extent.clip(span.start, span.stop):
                if row in MOMENTS and row not in rows:
                    yield piece, scratch(piece.size, dtype).zero_()
                else:
                    yield piece, staged(held(rows.get(row, rows["master"]), piece), dtype)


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
            for segment in _segments(file, item):
                batch.append(segment)
                size += (segment.stop - segment.start) * ITEM_SIZES[item.entry.dtype]
                if size >= _ROUND_BYTES:
                    yield batch
                    batch, size = [], 0
    yield batch


def _segments(file: PlannedFile, item: Item) -> list[Segment]:
    """Every row of a transposed matrix needs nearly all of the model's matrix, so such a tensor gets longer ones."""
    numel, length = item.entry.numel, SEGMENT
    while True:
        bounds = [(start, min(start + length, numel)) for start in range(0, max(1, numel), length)]
        segments = [Segment(file, item, start, stop, list(_needs(item, start, stop))) for start, stop in bounds]
        if len(segments) == 1 or sum(len(need.span) for it in segments for need in it.needs) <= _MOST_GATHERED * numel:
            return segments
        length *= 2


def _needs(item: Item, start: int, stop: int) -> Iterator[Need]:
    for region in item.regions:
        if parts := list(region.clip("stored", start, stop)):
            yield Need(region.name, joint_span(parts, "model"), parts)


def _gather(
    batches: Iterable[list[Segment]], sources: Sources, holdings: Holdings, peers: Group
) -> list[tuple[Segment, Tensor]]:
    """One round: send my pieces of the others' segments, and put together my own."""
    exchange, gathered = _Exchange(sources, holdings, peers), []
    for writer, batch in enumerate(batches):
        for segment in batch:
            row, dtype = segment.item.row, DTYPES[segment.item.entry.dtype]
            if writer == peers.index:
                gathered.append((segment, [exchange.receive(need, row, dtype) for need in segment.needs]))
            else:
                for need in segment.needs:
                    exchange.send(need, row, dtype, writer)
    exchange.run()
    return [(segment, _in_stored_order(segment, spans)) for segment, spans in gathered]


class _Exchange:
    def __init__(self, sources: Sources, holdings: Holdings, peers: Group) -> None:
        self._sources, self._holdings, self._peers = sources, holdings, peers
        self._sends: list[tuple[int, Tensor]] = []
        self._receives: list[tuple[int, Tensor]] = []
        self._scattered: list[tuple[Tensor, Tensor]] = []

    def send(self, need: Need, row: str, dtype: torch.dtype, writer: int) -> None:
        pieces = self._sources.of(need.name, need.span, row, dtype)
        self._sends += [(writer, values.view(torch.uint8)) for _, values in pieces]

    def receive(self, need: Need, row: str, dtype: torch.dtype) -> Tensor:
        """The whole range, once `run` has returned."""
        mine, start = list(self._sources.of(need.name, need.span, row, dtype)), need.span.start
        if len(mine) == 1 and mine[0][0].size == len(need.span):
            return mine[0][1]  # It is all here already, so it needs no copy.
        span = scratch(len(need.span), dtype)
        self._scattered += [(within(span, start, piece), values) for piece, values in mine]
        for holder, extent in self._holdings.get(need.name, ()):
            for piece in extent.clip(start, need.span.stop) if holder != self._peers.index else ():
                place = within(span, start, piece)
                landing = place[0] if piece.rows == 1 else scratch(piece.size, dtype)
                self._receives.append((holder, landing.view(torch.uint8)))
                if piece.rows > 1:
                    self._scattered.append((place, landing))
        return span

    def run(self) -> None:
        self._peers.exchange(self._sends, self._receives)
        for place, values in self._scattered:
            place.copy_(values.view(place.shape))


def _in_stored_order(segment: Segment, spans: list[Tensor]) -> Tensor:
    if len(spans) == 1 and segment.needs[0].regions[0].is_contiguous:
        return spans[0]
    values = scratch(segment.stop - segment.start, DTYPES[segment.item.entry.dtype])
    for need, span in zip(segment.needs, spans, strict=True):
        for region in need.regions:
            region.view("stored", values, segment.start).copy_(region.view("model", span, need.span.start))
    return values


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
