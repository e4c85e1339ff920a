"""Rotary positions, applied as the heads move between one fused tensor and three separate ones."""

import triton
import triton.language as tl
from torch import Tensor

_PAIRS = 1024  # That a program rotates.


def split_and_rotate(qkv: Tensor, table: Tensor, queries: int, keys: int) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (qkv.new_empty((len(qkv), heads, qkv.shape[2])) for heads in (queries, keys, keys))
    _launch(qkv.contiguous(), query, key, value, table, is_backward=False)
    return query, key, value


def split_and_rotate_backward(query: Tensor, key: Tensor, value: Tensor, table: Tensor) -> Tensor:
    qkv = query.new_empty((len(query), query.shape[1] + 2 * key.shape[1], query.shape[2]))
    _launch(qkv, query.contiguous(), key.contiguous(), value.contiguous(), table, is_backward=True)
    return qkv


def _launch(qkv: Tensor, query: Tensor, key: Tensor, value: Tensor, table: Tensor, is_backward: bool) -> None:
    rows, half = len(qkv) * qkv.shape[1], qkv.shape[2] // 2
    block = triton.next_power_of_2(half)
    at_once = max(1, _PAIRS // block)
    sizes = query.shape[1], key.shape[1], half, at_once, block
    _rotate[(triton.cdiv(rows, at_once),)](qkv, query, key, value, table.contiguous(), rows, is_backward, *sizes)


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    qkv: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    IS_BACKWARD: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row is one head of one token. Values are turned by an angle of zero."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, head = (row // (QUERIES + 2 * KEYS)).to(tl.int64), row % (QUERIES + 2 * KEYS)
    inside, turns = (row < rows) & (column < HALF), head < QUERIES + KEYS
    fused = qkv + row.to(tl.int64) * 2 * HALF + column
    kv_start = (token * KEYS + head - QUERIES) * 2 * HALF
    in_kv = tl.where(turns, key + kv_start, value + (kv_start - KEYS * 2 * HALF))
    apart = tl.where(head < QUERIES, query + (token * QUERIES + head) * 2 * HALF, in_kv) + column
    cos = tl.load(table + token * 2 * HALF + column, inside & turns, 1)
    sin = tl.load(table + token * 2 * HALF + HALF + column, inside & turns, 0)
    if IS_BACKWARD:
        source, target, sin = apart, fused, -sin
    else:
        source, target = fused, apart
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    tl.store(target, first * cos - second * sin, inside)
    tl.store(target + HALF, second * cos + first * sin, inside)
