"""The degrees of parallelism, and where each rank stands among them."""

import math
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal

Axis = Literal["tp", "sep", "sharding", "pp", "dp"]
# Fastest first, so that the busiest axes stay inside a machine.
AXES: tuple[Axis, ...] = ("tp", "sep", "sharding", "pp", "dp")
# The ranks that hold the same weights and divide their optimizer state.
SHARD_AXES: tuple[Axis, ...] = ("sep", "sharding")
# Who sums a bucket's gradients. "data": a reduce-scatter over SHARD_AXES, then an all-reduce over dp.
ReduceGroup = Literal["data"]
# The ranks that divide the batch.
DATA_AXES: tuple[Axis, ...] = ("sharding", "dp")


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    sharding: int = 1
    pp: int = 1
    tp: int = 1
    sep: int = 1
    vpp: int = 1

    @property
    def world_size(self) -> int:
        return self.size(*AXES)

    @property
    def chunks(self) -> int:
        """How many runs of layers the model is cut into. Chunk c lives on stage c % pp."""
        return self.pp * self.vpp

    def size(self, *axes: Axis) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def stride(self, axis: Axis) -> int:
        """How many ranks apart neighbours along `axis` are."""
        return self.size(*AXES[: AXES.index(axis)])

    def index(self, rank: int, *axes: Axis) -> int:
        """The place of `rank` in its group along `axes`."""
        place = 0
        for axis in reversed(AXES):
            if axis in axes:
                place = place * self.size(axis) + rank // self.stride(axis) % self.size(axis)
        return place

    def group(self, rank: int, *axes: Axis) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in rising order."""
        first = self.move(rank, **{str(axis): 0 for axis in axes})
        steps = [range(0, self.size(axis) * self.stride(axis), self.stride(axis)) for axis in axes]
        return tuple(sorted(first + sum(offsets) for offsets in product(*steps)))

    def move(self, rank: int, **places: int) -> int:
        """The rank that stands at `places` on the named axes, and with `rank` on the others."""
        moved = (axis for axis in AXES if axis in places)
        return rank + sum((places[axis] - self.index(rank, axis)) * self.stride(axis) for axis in moved)

    def flags(self) -> str:
        return " ".join(f"--{name} {degree}" for name, degree in vars(self).items() if degree > 1)


def split(total: int, parts: int) -> list[range]:
    """Cut `range(total)` as evenly as it goes. A cut into a * b parts refines the cut into a."""
    return [range(start, stop) for start, stop in pairwise(total * part // parts for part in range(parts + 1))]


def aligned_split(width: int, parts: int) -> list[range]:
    """Cut a matrix's width at round places, since a GPU's fast matmuls take no others. The last part has any odd rest.

    The narrower the parts, the finer the places, so that the parts stay nearly equal.
    """
    if width % (16 * parts) == 0:
        return split(width, parts)
    unit = 64 if width >= 1024 * parts else 16 if width >= 64 * parts else 1
    return [range(cut.start * unit, min(cut.stop * unit, width)) for cut in split(math.ceil(width / unit), parts)]


def deal(global_batch_size: int, data_ranks: int, micro_batch_size: int) -> tuple[int, int]:
    """The largest micro-batch that the busiest data rank really gets, and how many it runs."""
    sequences = math.ceil(global_batch_size / data_ranks)
    count = math.ceil(sequences / micro_batch_size)
    return math.ceil(sequences / count), count


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)
