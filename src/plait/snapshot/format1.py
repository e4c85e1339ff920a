"""Where the elements lie in snapshots of format 1, and in the buffers of a running job that writes that format.

Format 1 stored the shard plan but no extents, so reading it takes the bucket rule of its day. That rule is repeated
here, on the stored JSON, apart from today's in `plait.layout`. Never change it: a slot would be misread in silence.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from plait.layout.degrees import overlap, shifted
from plait.layout.shard_map import Extent, OwnedExtents

_Json = dict[str, Any]
_ALIGNMENT = 64
_MAX_BUCKETS = 1 << 14


def owned_extents(plan: _Json, rank: int) -> OwnedExtents:
    """With offsets into a row of the rank's state buffer, and into its parameter buffer for frozen weights."""
    tp, pp, dp = (plan["layout"][axis] for axis in ("tp", "pp", "dp"))
    shards = plan["layout"]["sep"] * plan["layout"]["sharding"]
    tp_index, shard = rank % tp, rank // tp % shards
    replica, stage = divmod(rank // (tp * shards), pp)
    held = [spec for spec in plan["parameters"] if any(chunk % pp == stage for chunk in spec["chunks"])]
    windows: list[tuple[Extent, range, int]] = []  # A window in the parameter buffer, its part to own, and its dim.

    def place(spec: _Json, offset: int) -> int:
        for tensor in spec["tensors"]:
            window, on_earlier_rank = _window(tensor, tp_index, offset)
            if stage == min(chunk % pp for chunk in spec["chunks"]):
                windows.append((window, range(offset + on_earlier_rank, offset + window.size), tensor["dim"]))
            offset += window.size
        return -(-offset // _ALIGNMENT) * _ALIGNMENT

    def section(spec: _Json) -> tuple[int, int]:
        chunk = next(chunk for chunk in spec["chunks"] if chunk % pp == stage)
        return chunk, 0 if len(spec["chunks"]) == 1 else -1 if chunk == spec["chunks"][0] else 1

    # Each section (a chunk, or its tied weight) was cut into equal buckets, and each bucket into equal shards.
    size, unit, cuts = 0, _ALIGNMENT * shards, []
    for _, specs in groupby(sorted((spec for spec in held if not spec["frozen"]), key=section), section):
        start = size
        for spec in specs:
            size = place(spec, size)
        units = math.ceil((size - start) / unit)
        count = min(_MAX_BUCKETS, math.ceil(units / max(1, plan["bucket_size"] // unit)))
        for number in range(count):
            bucket = _share(range(start, start + units * unit, unit), number, count)
            cut = _share(range(bucket.start, bucket.stop), shard, shards)
            cuts.append((cut, bucket.start // shards - cut.start))
        size = start + units * unit
    trained_size = size
    for spec in held:
        size = place(spec, size) if spec["frozen"] else size

    def extents(parts: list[tuple[range, int]]) -> Iterator[Extent]:
        """`parts` are rising ranges of the parameter buffer, each with what to add to its offsets."""
        for window, flat, dim in windows:
            for part, shift in parts[bisect_right(parts, flat.start, key=lambda it: it[0].stop) :]:
                if part.start >= flat.stop:
                    break
                within = shifted(overlap(part, flat), -window.offset)
                for extent in window._replace(offset=window.offset + shift).elements(within.start, within.stop):
                    yield extent if dim else extent._replace(stride=extent.width)

    state = _share(range(trained_size // shards), replica, dp)
    trained = [(part, shift) for cut, shift in cuts if (part := overlap(cut, shifted(state, -shift)))]
    frozen = _share(range(trained_size, size), replica * shards + shard, dp * shards)
    return OwnedExtents(tuple(extents(trained)), tuple(extents([(frozen, 0)])))


def _window(tensor: _Json, tp_index: int, offset: int) -> tuple[Extent, int]:
    """What a tensor-parallel rank holds of a tensor, and how many of its first elements the rank before holds too."""
    name, shape, windows = tensor["name"], tensor["shape"], tensor["windows"]
    if tensor["dim"] != 0:
        left, right = windows[tp_index]
        return Extent(name, left, shape[0], right - left, shape[1], offset), 0

    def elements(index: int) -> range:
        return range(*(row * math.prod(shape[1:]) for row in windows[index])) if windows else range(math.prod(shape))

    mine = elements(tp_index)
    on_earlier_rank = len(overlap(elements(tp_index - 1), mine)) if tp_index else 0
    return Extent(name, mine.start, 1, len(mine), len(mine), offset), on_earlier_rank


def _share(whole: range, index: int, parts: int) -> range:
    return whole[len(whole) * index // parts : len(whole) * (index + 1) // parts]
