"""Merging the ranks' shards into whole tensors, streamed into their files.

Each file has one writer, so no disk need be shared. Tensors are cut into slices of a bounded size, and the work goes in
rounds: every writer gathers its next few slices from the ranks that hold them, while a thread of its own writes out
those of the round before.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from plait.checkpoint.catalog import Folder
from plait.checkpoint.format import compress
from plait.checkpoint.format.blocks import BlockWriter
from plait.checkpoint.format.contents import MOMENTS, Holdings, Item, PlannedFile
from plait.checkpoint.format.manifest import DTYPES, GROUP, StoredFile
from plait.checkpoint.format.regions import Region, joint_bounds
from plait.checkpoint.format.tensor_file import bytes_of, scratch, staged
from plait.checkpoint.loading.read import SLICE_ELEMENTS
from plait.layout.shard_map import Extent
from plait.parallel.group import Group
from plait.state.owned import Owned, held, whole, within

_ROUND_BYTES = 16 << 20
_MOST_GATHERED = 4  # The most elements that may be gathered for each one that is stored.


class Need(NamedTuple):
    """What a slice needs of one of the model's tensors: a range of it, and the regions within that range."""

    name: str
    bounds: range
    regions: list[Region]


class Slice(NamedTuple):
    """Elements `[start, stop)` of a flattened stored tensor."""

    file: PlannedFile
    item: Item
    start: int
    stop: int
    needs: list[Need]


class LocalShards:
    """The shards that this process holds, by tensor. Frozen tensors and module buffers have only the row "master"."""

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

    def of(self, name: str, bounds: range, row: str, dtype: torch.dtype) -> Iterator[tuple[Extent, Tensor]]:
        """This process's parts of a range, on the CPU. A frozen tensor has zero moments, and is its own EMA."""
        for extent, rows in self.pieces.get(name, ()):
            for piece in extent.clip(bounds.start, bounds.stop):
                if row in MOMENTS and row not in rows:
                    yield piece, scratch(piece.size, dtype).zero_()
                else:
                    yield piece, staged(held(rows.get(row, rows["master"]), piece), dtype)


def write_files(
    folder: Folder, files: list[PlannedFile], shards: LocalShards, holdings: Holdings, peers: Group
) -> dict[str, StoredFile]:
    """Write and sync this process's files. After a failure it still sends others their data, and then raises."""
    output = _Output(folder)
    try:
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(output.write, [])
            for slices in _rounds(files, shards.pieces.keys(), peers.index):
                gathered = _gather(slices, shards, holdings, peers)
                writing.result()
                writing = thread.submit(output.write, gathered)
            writing.result()
        return output.finish()
    finally:
        output.close()


def _rounds(files: list[PlannedFile], names_held: Collection[str], process: int) -> list[list[Slice]]:
    """The slices that a process writes or may hold a part of, by round. A large job has a million others.

    A slice's round follows from the bytes that its writer has before it, so all who take part in it agree.
    """
    rounds: dict[int, list[Slice]] = defaultdict(list)
    before: dict[int, int] = defaultdict(int)
    # The smallest file comes last, because only the last file's sync is not overlapped with writing.
    for file in sorted(files, key=lambda file: -sum(item.entry.nbytes for item in file.items)):
        for item in file.items:
            itemsize = DTYPES[item.entry.dtype].itemsize
            if file.writer == process or any(region.name in names_held for region in item.regions):
                for slice_ in _slices(file, item):
                    rounds[(before[file.writer] + slice_.start * itemsize) // _ROUND_BYTES].append(slice_)
            before[file.writer] += item.entry.numel * itemsize
    return [rounds[number] for number in sorted(rounds)]


def _slices(file: PlannedFile, item: Item) -> list[Slice]:
    """Each slice of a transposed matrix needs nearly all of the model's matrix, so it gets fewer, longer slices."""
    numel, length = item.entry.numel, SLICE_ELEMENTS
    if len(item.entry.shape) == 3 and not all(region.is_contiguous for region in item.regions):
        matrices = math.lcm(math.prod(item.entry.shape[1:]), GROUP)  # Whole experts, so that each is gathered once.
        length = max(1, length // matrices) * matrices
    while True:
        slices = [Slice(file, item, start, min(start + length, numel), []) for start in range(0, max(1, numel), length)]
        for region in item.regions:
            bounds = region.bounds("stored")
            for slice_ in slices[bounds.start // length : -(-bounds.stop // length)]:
                if parts := list(region.clip("stored", slice_.start, slice_.stop)):
                    slice_.needs.append(Need(region.name, joint_bounds(parts, "model"), parts))
        if len(slices) == 1 or sum(len(need.bounds) for it in slices for need in it.needs) <= _MOST_GATHERED * numel:
            return slices
        length *= 2


def _gather(slices: list[Slice], shards: LocalShards, holdings: Holdings, peers: Group) -> list[tuple[Slice, Tensor]]:
    """One round: send this process's parts of the others' slices, and assemble its own."""
    exchange, gathered = _Exchange(shards, holdings, peers), []
    for slice_ in slices:
        row, dtype, writer = slice_.item.row, DTYPES[slice_.item.entry.dtype], slice_.file.writer
        if writer == peers.index:
            gathered.append((slice_, [exchange.receive(need, row, dtype) for need in slice_.needs]))
        else:
            for need in slice_.needs:
                exchange.send(need, row, dtype, writer)
    exchange.run()
    return [(slice_, _in_stored_order(slice_, buffers)) for slice_, buffers in gathered]


class _Exchange:
    def __init__(self, shards: LocalShards, holdings: Holdings, peers: Group) -> None:
        self._shards, self._holdings, self._peers = shards, holdings, peers
        self._sends: list[tuple[int, Tensor]] = []
        self._receives: list[tuple[int, Tensor]] = []
        self._scattered: list[tuple[Tensor, Tensor]] = []

    def send(self, need: Need, row: str, dtype: torch.dtype, writer: int) -> None:
        pieces = self._shards.of(need.name, need.bounds, row, dtype)
        self._sends += [(writer, values.view(torch.uint8)) for _, values in pieces]

    def receive(self, need: Need, row: str, dtype: torch.dtype) -> Tensor:
        """A buffer that holds the whole range once `run` has returned."""
        mine, start = list(self._shards.of(need.name, need.bounds, row, dtype)), need.bounds.start
        if len(mine) == 1 and mine[0][0].size == len(need.bounds):
            return mine[0][1]  # It is all here already, so it needs no copy.
        buffer = scratch(len(need.bounds), dtype)
        self._scattered += [(within(buffer, start, piece), values) for piece, values in mine]
        for holder, extent in self._holdings.get(need.name, ()):
            for piece in extent.clip(start, need.bounds.stop) if holder != self._peers.index else ():
                place = within(buffer, start, piece)
                target = place[0] if piece.rows == 1 else scratch(piece.size, dtype)
                self._receives.append((holder, target.view(torch.uint8)))
                if piece.rows > 1:
                    self._scattered.append((place, target))
        return buffer

    def run(self) -> None:
        self._peers.exchange(self._sends, self._receives)
        for place, values in self._scattered:
            place.copy_(values.view(place.shape))


def _in_stored_order(slice_: Slice, buffers: list[Tensor]) -> Tensor:
    if len(buffers) == 1 and slice_.needs[0].regions[0].is_contiguous:
        return buffers[0]
    values = scratch(slice_.stop - slice_.start, DTYPES[slice_.item.entry.dtype])
    for need, buffer in zip(slice_.needs, buffers, strict=True):
        for region in need.regions:
            region.view("stored", values, slice_.start).copy_(region.view("model", buffer, need.bounds.start))
    return values


class _Output:
    """A writer's files, each written while the one before is synced. After a failure it drops what it is given."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, BlockWriter] = {}
        self._syncer = ThreadPoolExecutor(1)
        self._syncs: dict[str, Future[StoredFile]] = {}
        self._failure: OSError | None = None

    def write(self, slices: list[tuple[Slice, Tensor]]) -> None:
        if self._failure:
            return
        try:
            for slice_, values in slices:
                encoding = slice_.item.entry.encoding
                data = bytes_of(compress.encode(values, encoding) if encoding and len(values) else values)
                self._open(slice_.file).write(data)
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
