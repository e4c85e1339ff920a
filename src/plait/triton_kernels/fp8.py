"""The cast to fp8, in two passes: one finds the largest element, and one writes the codes both ways round."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAXIMA, _BLOCK = 1024, 4096  # The first pass leaves a maximum for each of its programs.
_TILE_ROWS, _TILE_COLUMNS, _WARPS = 64, 128, 4


def cast(values: Tensor, dtype: torch.dtype, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
    values, (rows, columns) = values.contiguous(), (size + -size % multiple for size in values.shape)
    maxima, unit = values.new_empty(_MAXIMA, dtype=torch.int32), values.new_empty((), dtype=torch.float32)
    codes, transposed = (values.new_empty(shape, dtype=torch.uint8) for shape in ((rows, columns), (columns, rows)))
    _find_maxima[(_MAXIMA,)](values, maxima, values.numel(), _BLOCK)
    grid = triton.cdiv(columns, _TILE_COLUMNS), triton.cdiv(rows, _TILE_ROWS)
    limits = torch.finfo(dtype)
    constants = limits.max, limits.smallest_normal, -int(math.log2(limits.eps)), _MAXIMA, _TILE_ROWS, _TILE_COLUMNS
    _encode[grid](values, maxima, codes, transposed, unit, *values.shape, rows, columns, *constants, num_warps=_WARPS)
    return codes.view(dtype), transposed.view(dtype), unit


@triton.jit
def _find_maxima(values: tl.tensor, maxima: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Magnitudes are compared by their bits, which puts NaN on top. A maximum of floats would drop it."""
    largest = tl.zeros((BLOCK,), tl.int32)
    blocks = (count - 1) // BLOCK + 1  # tl.cdiv adds first, which overflows for a count just below 2^31.
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        bits = tl.load(values + at, at < count, 0).to(tl.float32).to(tl.int32, bitcast=True)
        largest = tl.maximum(largest, bits & 0x7FFFFFFF)
    tl.store(maxima + tl.program_id(0), tl.max(largest, 0))


@triton.jit
def _round(wide: tl.tensor, SMALLEST_NORMAL: tl.constexpr, DROPPED: tl.constexpr) -> tl.tensor:
    """The nearest code, ties to even.

    By integers, because ptxas 12.9 corrupts the result of its fp8 conversion if that is stored both ways round
    (Triton's issue 11111). Scaled so that their smallest normal numbers meet, a code is the middle of an fp32's bits.
    """
    bits = (wide * (2.0**-126 / SMALLEST_NORMAL)).to(tl.int32, bitcast=True)
    magnitude = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED
    return (magnitude & 0x7F | bits >> 24 & 0x80).to(tl.uint8)


@triton.jit
def _encode(
    values: tl.tensor,
    maxima: tl.tensor,
    codes: tl.tensor,
    transposed: tl.tensor,
    unit: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    padded_rows: tl.tensor,
    padded_columns: tl.tensor,
    LARGEST_CODE: tl.constexpr,
    SMALLEST_NORMAL: tl.constexpr,
    DIGITS: tl.constexpr,
    MAXIMA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # From the last rows back, since the first pass has just left those in the cache.
    row = (tl.num_programs(1) - 1 - tl.program_id(1)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tile = tl.load(values + row * columns + column, (row < rows) & (column < columns), 0)
    largest = tl.max(tl.load(maxima + tl.arange(0, MAXIMA)), 0).to(tl.float32, bitcast=True)
    least_unit = tl.div_rn(largest, LARGEST_CODE)
    # Filling the mantissa carries into the exponent, which rounds up to a power of two.
    power = ((least_unit.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    power = tl.where(least_unit < float("inf"), tl.maximum(power, 2.0**-60), least_unit)
    tl.store(unit, power, (tl.program_id(0) == 0) & (tl.program_id(1) == 0))
    encoded = _round(tile.to(tl.float32) * tl.div_rn(1.0, power), SMALLEST_NORMAL, 23 - DIGITS)
    inside = (row < padded_rows) & (column < padded_columns)
    tl.store(codes + row * padded_columns + column, encoded, inside)
    tl.store(transposed + column * padded_rows + row, encoded, inside)
