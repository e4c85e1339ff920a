"""The one way to load: fill the extents that I want from whatever holds them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from plait.checkpoint.coordination import all_or_fail
from plait.checkpoint.format import compress
from plait.checkpoint.format.blocks import FileReader
from plait.checkpoint.format.manifest import GROUP, StoredTensor, row_bytes
from plait.checkpoint.format.tensor_file import DTYPES, bytes_of, scratch
from plait.checkpoint.global_view import Pooled
from plait.errors import PlaitError
from plait.layout.shard_map import Extent
from plait.parallel.group import Group
from plait.state.owned import held, within

SEGMENT = 1 << 21  # The elements of a tensor that are handled at once. A multiple of the quantizer's group.
_RUN = 1 << 23  # The elements that a thread takes in one go.
_THREADS = min(4, os.cpu_count() or 1)
_REMOTE_THREADS = 8


class Want(NamedTuple):
    stored: StoredTensor
    extent: Extent
    buffer: Tensor  # Flat, on any device.


def read_range(reader: FileReader, stored: StoredTensor, start: int, stop: int) -> Tensor:
    """Elements `[start, stop)` of a flattened tensor."""
    if stored.encoding is None:
        values = scratch(stop - start, DTYPES[stored.dtype])
        reader.read_into(stored.file, stored.offset + start * values.itemsize, bytes_of(values))
        return values
    first, row = start // GROUP, row_bytes(stored.encoding)
    data = scratch((-(-stop // GROUP) - first) * row, torch.uint8)
    reader.read_into(stored.file, stored.offset + first * row, bytes_of(data))
    return compress.decode(data, stored.encoding)[start - first * GROUP : stop - first * GROUP]


def read_segments(reader: FileReader, stored: StoredTensor) -> Iterator[Tensor]:
    for start in range(0, stored.numel, SEGMENT):
        yield read_range(reader, stored, start, min(start + SEGMENT, stored.numel))


def fill(reader: FileReader, wants: Iterable[Want]) -> None:
    """From files that this process sees."""

    def fill_run(run: list[Want]) -> None:
        with reader.store.streaming():
            for want in run:
                _fill_one(reader, want)

    threads = ThreadPoolExecutor(_REMOTE_THREADS if reader.store.is_remote else _THREADS)
    try:
        list(threads.map(fill_run, _in_runs(_in_segments(wants))))
    finally:
        threads.shutdown(cancel_futures=True)


def fill_together(pooled: Pooled, wants: list[Want], peers: Group) -> None:
    """From files that any rank sees."""
    near = [want for want in wants if peers.index in pooled.holders[want.stored.file]]
    far = _in_segments(want for want in wants if peers.index not in pooled.holders[want.stored.file])
    all_or_fail(peers, lambda: fill(pooled.reader, near) if pooled.reader else None)
    all_or_fail(peers, lambda: _trade(pooled, far, peers))


def _in_segments(wants: Iterable[Want]) -> list[Want]:
    """Cut to a bounded size, and put in the order of the files."""
    pieces = [
        want._replace(extent=piece)
        for want in wants
        for start in range(want.extent.start // SEGMENT * SEGMENT, want.extent.stop, SEGMENT)
        for piece in want.extent.clip(start, start + SEGMENT)
    ]
    return sorted(pieces, key=lambda want: (want.stored.file, want.stored.offset, want.extent.start))


def _in_runs(wants: list[Want]) -> Iterator[list[Want]]:
    """A thread takes neighbours together, so that it reads its file in order and each block once."""
    run, size = [], 0
    for want in wants:
        run.append(want)
        size += want.extent.size
        if size >= _RUN:
            yield run
            run, size = [], 0
    yield run


def _fill_one(reader: FileReader, want: Want) -> None:
    stored, extent, target = want.stored, want.extent, held(want.buffer, want.extent)
    if extent.rows == 1 and target.is_cpu and target.dtype == DTYPES[stored.dtype] and not stored.encoding:
        reader.read_into(stored.file, stored.offset + extent.start * target.itemsize, bytes_of(target))
    else:
        target.view(extent.rows, extent.width).copy_(_read_extent(reader, stored, extent))


def _read_extent(reader: FileReader, stored: StoredTensor, extent: Extent) -> Tensor:
    return within(read_range(reader, stored, extent.start, extent.stop), extent.start, extent)


def _trade(pooled: Pooled, wants: list[Want], peers: Group) -> None:
    """Holders read and send what others cannot see.

    All go through the transfers in one order, so none can deadlock, and each holds one segment at a time.
    """
    asked = peers.gather_json([(want.stored.model_dump(), want.extent) for want in wants])
    failure: Exception | None = None
    for receiver, number, holder in _transfers(asked, pooled.holders):
        if peers.index not in (receiver, holder):
            continue
        stored, extent = StoredTensor(**asked[receiver][number][0]), Extent(*asked[receiver][number][1])
        values = scratch(extent.size, DTYPES[stored.dtype])
        if peers.index == receiver:
            peers.receive(values.view(torch.uint8), holder).wait()
            held(wants[number].buffer, extent).copy_(values)
            continue
        try:
            assert pooled.reader is not None
            values.view(extent.rows, extent.width).copy_(_read_extent(pooled.reader, stored, extent))
        except (OSError, PlaitError) as error:  # The receiver waits for something, and hears of this at the end.
            failure = failure or error
            values.zero_()
        peers.send(values.view(torch.uint8), receiver).wait()
    if failure:
        raise failure


def _transfers(asked: list[list[list[dict]]], holders: Mapping[str, list[int]]) -> Iterator[tuple[int, int, int]]:
    """Yield a receiver, the number of its request, and a holder. Receivers take turns, so pairs work at once."""
    served: Counter[int] = Counter()
    chosen: dict[tuple[int, str], int] = {}  # One holder for a file, so that it can reuse the blocks that it has read.
    for number, requests in enumerate(zip_longest(*asked)):
        for receiver, request in enumerate(requests):
            if request is not None:
                file = request[0]["file"]
                if (receiver, file) not in chosen:
                    chosen[receiver, file] = min(holders[file], key=served.__getitem__)
                served[chosen[receiver, file]] += 1
                yield receiver, number, chosen[receiver, file]
