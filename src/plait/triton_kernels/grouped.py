"""Matmuls of rows that are sorted by expert. The offsets are read on the device, so the host never waits for them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class _Tile(NamedTuple):
    """Of the result, which a program makes from slices of the operands that are `depth` deep."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int


# By the bytes of an element. Both fit the 99 KiB of shared memory that consumer cards have.
_MATMUL_TILES = {2: _Tile(128, 256, 64, 8, 3), 4: _Tile(64, 64, 32, 4, 2)}
# Smaller, so that two programs share a multiprocessor, and one multiplies while the other updates its totals.
_TOTAL_TILES = {2: _Tile(128, 128, 64, 4, 3), 4: _Tile(64, 64, 32, 4, 2)}
_BAND = tl.constexpr(8)  # Programs go down so many tiles before they go across, so that the L2 cache serves most reads.
_LEAST = 16  # `tl.dot` takes no smaller side.


def grouped_matmul(rows: Tensor, matrices: Tensor, offsets: Tensor, biases: Tensor | None) -> Tensor:
    (experts, inputs, outputs), tile = matrices.shape, _MATMUL_TILES[rows.itemsize]
    products = rows.new_empty((len(rows), outputs))
    block = tile.height, _fitted(tile.width, outputs), _fitted(tile.depth, inputs)
    # Each expert's last tile may be partly full. The host does not know how many are, so spare programs end at once.
    tiles = len(rows) // tile.height + experts
    _grouped_matmul[(tiles * triton.cdiv(outputs, block[1]),)](
        *(rows.contiguous(), matrices, biases, offsets, products, tiles),
        *(experts, triton.next_power_of_2(experts), inputs, outputs, *matrices.stride(), *block),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return products


def add_grouped_products(left: Tensor, right: Tensor, offsets: Tensor, totals: Tensor) -> None:
    (experts, height, width), tile = totals.shape, _TOTAL_TILES[left.itemsize]
    block = _fitted(tile.height, height), _fitted(tile.width, width), tile.depth
    _add_grouped_products[(triton.cdiv(height, block[0]) * triton.cdiv(width, block[1]), experts)](
        *(left.contiguous(), right.contiguous(), offsets, totals, height, width, *block),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _fitted(side: int, size: int) -> int:
    return max(_LEAST, min(side, triton.next_power_of_2(size)))


@triton.jit
def _place(down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile, among so many down and across."""
    band, within = tl.program_id(0) // (_BAND * across), tl.program_id(0) % (_BAND * across)
    height = tl.minimum(down - band * _BAND, _BAND)
    return band * _BAND + within % height, within // height


@triton.jit
def _inside(places: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A constant if the blocks divide the size, so that the compiler drops the mask."""
    return tl.full(places.shape, 1, tl.int1) if SIZE % BLOCK == 0 else places < SIZE


@triton.jit(do_not_specialize=["tiles"])
def _grouped_matmul(
    rows: tl.tensor,
    matrices: tl.tensor,
    biases: tl.tensor,
    offsets: tl.tensor,
    products: tl.tensor,
    tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    tile, across = _place(tiles, tl.cdiv(OUTPUTS, WIDTH))
    each = tl.arange(0, EXPERT_BLOCK)
    counts = tl.load(offsets + each + 1, each < EXPERTS, 0) - tl.load(offsets + each, each < EXPERTS, 0)
    ends = tl.cumsum(tl.cdiv(counts, HEIGHT))  # Of each expert's tiles.
    expert = tl.sum((ends <= tile).to(tl.int32))
    if expert >= EXPERTS:
        return
    first = tl.load(offsets + expert) + (tile - tl.max(tl.where(ends <= tile, ends, 0))) * HEIGHT
    count = tl.load(offsets + expert + 1) - first

    row, column, depth = tl.arange(0, HEIGHT), across * WIDTH + tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    has_column = _inside(column, OUTPUTS, WIDTH)
    # Rows past the expert's last read that one again, which is faster than a mask. They are not stored.
    left = rows + first.to(tl.int64) * INPUTS + (tl.minimum(row, count - 1)[:, None] * INPUTS + depth[None, :])
    right = matrices + expert.to(tl.int64) * EXPERT_STRIDE
    right += depth[:, None] * INPUT_STRIDE + column[None, :] * OUTPUT_STRIDE
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        has_depth = _inside(start + depth, INPUTS, DEPTH)
        of_rows = tl.load(left + start, has_depth[None, :], 0.0)
        of_matrix = tl.load(right + start * INPUT_STRIDE, has_depth[:, None] & has_column[None, :], 0.0)
        total = tl.dot(of_rows, of_matrix, total, input_precision="ieee")
    if biases is not None:
        total += tl.load(biases + expert * OUTPUTS + column, has_column, 0.0).to(tl.float32)[None, :]
    target = products + first.to(tl.int64) * OUTPUTS + (row[:, None] * OUTPUTS + column[None, :])
    tl.store(target, total, (row < count)[:, None] & has_column[None, :])


@triton.jit
def _add_grouped_products(
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    totals: tl.tensor,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    first = tl.load(offsets + expert)
    count = tl.load(offsets + expert + 1) - first
    if count == 0:
        return
    down, across = _place(tl.cdiv(LEFT, HEIGHT), tl.cdiv(RIGHT, WIDTH))
    line, column, row = down * HEIGHT + tl.arange(0, HEIGHT), across * WIDTH + tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    has_line, has_column = _inside(line, LEFT, HEIGHT)[:, None], _inside(column, RIGHT, WIDTH)[None, :]
    left += first.to(tl.int64) * LEFT
    right += first.to(tl.int64) * RIGHT
    in_left, in_right = line[:, None] + row[None, :] * LEFT, row[:, None] * RIGHT + column[None, :]
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, count, DEPTH):
        has_row = row < count - start
        of_left = tl.load(left + in_left, has_line & has_row[None, :], 0.0)
        of_right = tl.load(right + in_right, has_row[:, None] & has_column, 0.0)
        total = tl.dot(of_left, of_right, total, input_precision="ieee")
        left += DEPTH * LEFT
        right += DEPTH * RIGHT
    target = totals + expert.to(tl.int64) * (LEFT * RIGHT) + (line[:, None] * RIGHT + column[None, :])
    tl.store(target, tl.load(target, has_line & has_column) + total, has_line & has_column)
