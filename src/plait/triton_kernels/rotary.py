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
    block = triton.next_power_of_2(qkv.shape[2] // 2)
    at_once = max(1, _PAIRS // block)
    programs = sum(triton.cdiv(len(qkv) * part.shape[1], at_once) for part in (query, key, value))
    sizes = query.shape[1], key.shape[1], qkv.shape[2] // 2, at_once, block
    _rotary[(programs,)](qkv, query, key, value, table.contiguous(), len(qkv), is_backward, *sizes)


@triton.jit(do_not_specialize=["tokens"])
def _rotary(
    qkv: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    IS_BACKWARD: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row is one head of one token. The programs take the queries' rows, then the keys', then the values'."""
    program, column = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    for part in tl.static_range(3):
        heads, apart = QUERIES if part == 0 else KEYS, query if part == 0 else key if part == 1 else value
        if (program >= 0) & (program * ROWS < tokens * heads):
            row = program * ROWS + tl.arange(0, ROWS)[:, None]
            token, inside = (row // heads).to(tl.int64), (row < tokens * heads) & (column < HALF)
            head = row % heads + (0 if part == 0 else QUERIES + (part - 1) * KEYS)
            source = qkv + (token * (QUERIES + 2 * KEYS) + head) * 2 * HALF + column
            target = apart + row.to(tl.int64) * 2 * HALF + column
            if IS_BACKWARD:
                source, target = target, source
            first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
            if part < 2:
                cos = tl.load(table + token * 2 * HALF + column, inside)
                sin = tl.load(table + token * 2 * HALF + HALF + column, inside) * (-1 if IS_BACKWARD else 1)
                first, second = first * cos - second * sin, second * cos + first * sin
            tl.store(target, first, inside)
            tl.store(target + HALF, second, inside)
        program -= tl.cdiv(tokens * heads, ROWS)
