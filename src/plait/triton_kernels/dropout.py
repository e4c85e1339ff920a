"""Dropout in one pass over memory, with the masks of `plait.ops.dropout`."""

import triton
import triton.language as tl
from torch import Tensor

_ROWS, _BLOCK = 32, 128


def dropout(x: Tensor, token_keys: Tensor, feature_keys: Tensor, rate: float) -> Tensor:
    (rows, width), dropped = x.shape, x.new_empty(x.shape)
    _dropout[(triton.cdiv(rows, _ROWS), triton.cdiv(width, _BLOCK))](
        *(x.contiguous(), token_keys, feature_keys, dropped, rows),
        *(int(rate * 2**32) - 2**31, 1 / (1 - rate), width, _ROWS, _BLOCK),
    )
    return dropped


@triton.jit(do_not_specialize=["rows", "least"], do_not_specialize_on_alignment=["token_keys"])
def _dropout(
    x: tl.tensor,
    token_keys: tl.tensor,
    feature_keys: tl.tensor,
    dropped: tl.tensor,
    rows: tl.tensor,
    least: tl.tensor,
    factor: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = row.to(tl.int64) * WIDTH + column, (row < rows) & (column < WIDTH)
    bits = (tl.load(token_keys + row, row < rows) ^ tl.load(feature_keys + column, column < WIDTH)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    tl.store(dropped + at, tl.where(bits >= least, tl.load(x + at, inside).to(tl.float32) * factor, 0.0), inside)
