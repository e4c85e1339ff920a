"""What the experts do to their rows besides matmuls: the weighted activation, and each token's sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.triton_kernels.glu import gate_sigmoid, gate_slope

_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(128)  # Of a block.

Glu = tuple[bool, float, float, float | None]


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    (tokens, choices), width = places.shape, rows.shape[1]
    sums, grid = rows.new_empty((tokens, width)), (triton.cdiv(tokens, _ROWS.value), triton.cdiv(width, _COLUMNS.value))
    _sum_rows[grid](rows.contiguous(), places.contiguous(), sums, tokens, choices, width)
    return sums


def weighted_glu(gate_up: Tensor, weights: Tensor, glu: Glu) -> Tensor:
    inner, grid = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2)), (triton.cdiv(len(gate_up), _ROWS.value),)
    _weighted_glu[grid](gate_up.contiguous(), weights.contiguous(), inner, *inner.shape, *glu)
    return inner


def weighted_glu_backward(gradient: Tensor, gate_up: Tensor, weights: Tensor, glu: Glu) -> tuple[Tensor, Tensor]:
    results = gate_up.new_empty(gate_up.shape), torch.empty_like(weights, memory_format=torch.contiguous_format)
    operands = gradient.contiguous(), gate_up.contiguous(), weights.contiguous()
    _weighted_glu_backward[(triton.cdiv(len(gate_up), _ROWS.value),)](*operands, *results, *gradient.shape, *glu)
    return results


@triton.jit
def _rows() -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _sum_rows(
    rows: tl.tensor, places: tl.tensor, sums: tl.tensor, tokens: tl.tensor, CHOICES: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    token, column = _rows(), tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    total = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(places + token * CHOICES + choice, token < tokens, 0)
        total += tl.load(rows + row * WIDTH + column, inside).to(tl.float32)
    tl.store(sums + token * WIDTH + column, total, inside)


@triton.jit
def _operands(
    gates: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, OFFSET: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The gate and `up`, then where each was not clamped. Unlike `tl.minimum`, this hides no NaN."""
    gate, up = tl.load(gates, inside, 0.0).to(tl.float32), tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    keeps_gate, keeps_up = inside, inside
    if LIMIT is not None:
        keeps_gate, keeps_up = gate <= LIMIT, tl.abs(up) <= LIMIT
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return gate, up + OFFSET, keeps_gate, keeps_up


@triton.jit(do_not_specialize=["rows"])
def _weighted_glu(
    gate_up: tl.tensor,
    weights: tl.tensor,
    inner: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    IS_GELU: tl.constexpr,
    SLOPE: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row = _rows()
    weight = tl.load(weights + row, row < rows)
    for start in range(0, WIDTH, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)[None, :]
        inside = (row < rows) & (column < WIDTH)
        gate, up, _, _ = _operands(gate_up + row * (2 * WIDTH) + column, inside, WIDTH, OFFSET, LIMIT)
        tl.store(inner + row * WIDTH + column, gate * gate_sigmoid(gate * SLOPE, IS_GELU) * up * weight, inside)


@triton.jit(do_not_specialize=["rows"])
def _weighted_glu_backward(
    gradient: tl.tensor,
    gate_up: tl.tensor,
    weights: tl.tensor,
    through: tl.tensor,
    of_weights: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    IS_GELU: tl.constexpr,
    SLOPE: tl.constexpr,
    OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    row = _rows()
    weight = tl.load(weights + row, row < rows)
    of_weight = tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for start in range(0, WIDTH, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)[None, :]
        at_gate, inside = row * (2 * WIDTH) + column, (row < rows) & (column < WIDTH)
        gate, up, keeps_gate, keeps_up = _operands(gate_up + at_gate, inside, WIDTH, OFFSET, LIMIT)
        sigmoid = gate_sigmoid(gate * SLOPE, IS_GELU)
        shared = sigmoid * tl.load(gradient + row * WIDTH + column, inside, 0.0).to(tl.float32)
        of_weight += shared * gate * up
        of_gate = (up + up * gate_slope(gate * SLOPE, sigmoid, IS_GELU)) * shared
        tl.store(through + at_gate, of_gate * weight * keeps_gate, inside)
        tl.store(through + at_gate + WIDTH, gate * shared * weight * keeps_up, inside)
    tl.store(of_weights + row, tl.sum(of_weight, 1, keep_dims=True), row < rows)
