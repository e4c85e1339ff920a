"""The degrees of parallelism, and where each rank stands among them."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise, product
from typing import Literal

Axis = Literal["tp", "sep", "sharding", "pp", "dp"]
# Fastest first, so that the busiest axes stay inside a machine.
AXES: tuple[Axis, ...] = ("tp", "sep", "sharding", "pp", "dp")
# The ranks that hold the same weights and divide their optimizer state.
SHARD_AXES: tuple[Axis, ...] = ("sep", "sharding")
# The ranks that divide the batch.
DATA_AXES: tuple[Axis, ...] = ("sharding", "dp")
# Expert parallelism adds no ranks. It arranges a stage's sep x sharding x dp ranks a second time, on three other axes:
# the ranks that divide the experts, those that divide one expert's optimizer state, and those that replicate it.
AnyAxis = Axis | Literal["ep", "expert_shard", "expert_dp"]
# Who sums a bucket's gradients: a reduce-scatter over the first axes, then an all-reduce over the second.
ReduceGroup = Literal["data", "expert"]
REDUCE_AXES: dict[ReduceGroup, tuple[tuple[AnyAxis, ...], AnyAxis]] = {
    "data": (SHARD_AXES, "dp"),
    "expert": (("expert_shard",), "expert_dp"),
}


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    sharding: int = 1
    pp: int = 1
    tp: int = 1
    sep: int = 1
    vpp: int = 1
    ep: int = 1  # It must divide `expert_ranks`.

    @property
    def world_size(self) -> int:
        return self.size(*AXES)

    @property
    def chunks(self) -> int:
        """How many runs of layers the model is cut into. Chunk c lives on stage c % pp."""
        return self.pp * self.vpp

    @property
    def expert_ranks(self) -> int:
        """The ranks that ep is taken from: those of a stage that hold the same weights and see different tokens."""
        return self.size("dp", *SHARD_AXES)

    @property
    def shards(self) -> dict[ReduceGroup, int]:
        """How many ranks divide the optimizer state of each group's buckets."""
        return {group: self.size(*axes) for group, (axes, _) in REDUCE_AXES.items()}

    def sharding_stage(self, asked: int) -> int:
        """With no ranks to shard over, a later stage would only add copies."""
        return asked if self.sep * self.sharding > 1 else 1

    def size(self, *axes: AnyAxis) -> int:
        return math.prod(size for _, size in self.digits(*axes))

    def stride(self, axis: Axis) -> int:
        """How many ranks apart neighbours along `axis` are."""
        return self.size(*AXES[: AXES.index(axis)])

    def digits(self, *axes: AnyAxis) -> tuple[tuple[int, int], ...]:
        """A rank's number has mixed radix. These are the stride and the radix of the digits of `axes`, lowest first."""
        return _digits(self, axes)

    def index(self, rank: int, *axes: AnyAxis) -> int:
        """The place of `rank` in its group along `axes`."""
        place = 0
        for stride, size in reversed(self.digits(*axes)):
            place = place * size + rank // stride % size
        return place

    def group(self, rank: int, *axes: AnyAxis) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in rising order."""
        digits = self.digits(*axes)
        first = rank - sum(rank // stride % size * stride for stride, size in digits)
        steps = [range(0, size * stride, stride) for stride, size in digits]
        return tuple(sorted(first + sum(offsets) for offsets in product(*steps)))

    def move(self, rank: int, **places: int) -> int:
        """The rank that stands at `places` on the named axes, and with `rank` on the others."""
        moved = (axis for axis in AXES if axis in places)
        return rank + sum((places[axis] - self.index(rank, axis)) * self.stride(axis) for axis in moved)

    def flags(self) -> str:
        return " ".join(f"--{name} {degree}" for name, degree in vars(self).items() if degree > 1)


@lru_cache(4096)
def _digits(layout: Layout, axes: tuple[AnyAxis, ...]) -> tuple[tuple[int, int], ...]:
    digits: dict[AnyAxis, list[tuple[int, int]]] = {}
    stride = 1
    for axis in AXES:
        digits[axis] = [(stride, getattr(layout, axis))]
        stride *= getattr(layout, axis)
    # ep takes what it can from the shard ranks, which lie close together, and the rest from dp.
    shards, dp_stride = layout.sep * layout.sharding, stride // layout.dp
    near = math.gcd(layout.ep, shards)
    far = layout.ep // near
    digits["ep"] = [(layout.tp, near), (dp_stride, far)]
    digits["expert_shard"] = [(layout.tp * near, shards // near)]
    digits["expert_dp"] = [(dp_stride * far, layout.dp // far)]
    return tuple(sorted(digit for axis in axes for digit in digits[axis] if digit[1] > 1))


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
