"""RMS norm. A row is a token of the residual stream, or one head of a token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048  # Elements that a program holds at once, unless a single row is wider.
_ELEMENTS_PER_WARP = 512
_PARTIAL_SUMS = 512  # Of the weight's gradient: one for each program of the backward pass. So many fill any card.
_SUMMED_COLUMNS = 16


def add_and_norm(x: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    x, (rows, tiles, sizes) = _with_dense_tokens(x), _tiling(x)
    normed, scale = x.new_empty(x.shape), x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    total, update = (x, None) if update is None else (torch.empty_like(normed), update.contiguous())
    _norm[(tiles,)](x, update, weight, total, normed, scale, rows, eps, X_STRIDE=x.stride(0), **sizes)
    return total, normed, scale


def norm_backward(
    gradient: Tensor, residual: Tensor | None, x: Tensor, weight: Tensor, scale: Tensor, weight_gradient: Tensor | None
) -> Tensor:
    x, gradient, (rows, tiles, sizes) = _with_dense_tokens(x), _with_dense_tokens(gradient), _tiling(x)
    residual = None if residual is None else residual.contiguous()
    width, programs = len(weight), min(tiles, _PARTIAL_SUMS)
    through, sums = x.new_empty(x.shape), scale.new_empty((programs, width))
    strides = {"X_STRIDE": x.stride(0), "GRADIENT_STRIDE": gradient.stride(0)}
    _norm_backward[(programs,)](gradient, residual, x, weight, scale, through, sums, rows, **strides, **sizes)
    if weight_gradient is not None:
        _norm_weight_gradient[(triton.cdiv(width, _SUMMED_COLUMNS),)](
            sums, weight_gradient, programs, width, _PARTIAL_SUMS, _SUMMED_COLUMNS, num_warps=8
        )
    return through


def _with_dense_tokens(x: Tensor) -> Tensor:
    """Queries and keys are slices of one tensor, so there may be gaps between tokens. Any other gap costs a copy."""
    return x if x[:1].is_contiguous() and x.stride(0) >= x.shape[1:].numel() else x.contiguous()


def _tiling(x: Tensor) -> tuple[int, int, dict[str, int]]:
    """The number of rows and of tiles, and the sizes that the kernels are compiled for."""
    rows, block = x.shape[:-1].numel(), triton.next_power_of_2(x.shape[-1])
    at_once = max(1, _TILE // block)
    sizes = {"HEADS": x.shape[1:-1].numel(), "WIDTH": x.shape[-1], "ROWS": at_once, "BLOCK": block}
    return rows, triton.cdiv(rows, at_once), sizes | {"num_warps": min(16, at_once * block // _ELEMENTS_PER_WARP)}


@triton.jit
def _row_start(row: tl.tensor, STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return (row // HEADS).to(tl.int64) * STRIDE + row % HEADS * WIDTH


@triton.jit(do_not_specialize=["rows"])
def _norm(
    x: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    X_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    wide = tl.load(x + _row_start(row, X_STRIDE, HEADS, WIDTH) + column, inside, 0).to(tl.float32)
    if update is not None:
        rounded = (wide + tl.load(update + at, inside, 0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        wide = rounded.to(tl.float32)  # The backward pass will see the rounded sum, so the norm must be of that.
    reciprocal = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / WIDTH + eps)
    tl.store(normed + at, wide * reciprocal * tl.load(weight + column, column < WIDTH).to(tl.float32), inside)
    tl.store(scale + row, reciprocal, row < rows)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    gradient: tl.tensor,
    residual: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    through: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    X_STRIDE: tl.constexpr,
    GRADIENT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    gain = tl.load(weight + column, column < WIDTH, 0).to(tl.float32)
    of_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
        wide = tl.load(gradient + _row_start(row, GRADIENT_STRIDE, HEADS, WIDTH) + column, inside, 0).to(tl.float32)
        unit = tl.load(x + _row_start(row, X_STRIDE, HEADS, WIDTH) + column, inside, 0).to(tl.float32)
        passed = 0.0 if residual is None else tl.load(residual + at, inside)
        reciprocal = tl.load(scale + row, row < rows, 0)
        unit *= reciprocal
        of_weight += wide * unit
        wide *= gain
        along = tl.sum(wide * unit, 1, keep_dims=True) / WIDTH
        tl.store(through + at, (wide - unit * along) * reciprocal + passed, inside)
    tl.store(sums + tl.program_id(0) * WIDTH + column, tl.sum(of_weight, 0, keep_dims=True), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _norm_weight_gradient(
    sums: tl.tensor, total: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, column = tl.arange(0, ROWS)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    added = tl.sum(tl.load(sums + row * WIDTH + column, (row < rows) & (column < WIDTH), 0), 0)
    tl.store(total + column, tl.load(total + column, column < WIDTH) + added, column < WIDTH)
