"""Rotary positions, applied as the heads move between one fused tensor and three separate ones."""

import triton
import triton.language as tl
from torch import Tensor

_PAIRS = 1024  # That a program rotates.


def split_and_rotate(
    qkv: Tensor, table: Tensor, queries: int, keys: int, interleaved: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (qkv.new_empty((len(qkv), heads, qkv.shape[2])) for heads in (queries, keys, keys))
    _launch(qkv.contiguous(), query, key, value, table, interleaved, is_backward=False)
    return query, key, value


def split_and_rotate_backward(
    query: Tensor, key: Tensor, value: Tensor, table: Tensor, interleaved: bool = False
) -> Tensor:
    qkv = query.new_empty((len(query), query.shape[1] + 2 * key.shape[1], query.shape[2]))
    _launch(qkv, query.contiguous(), key.contiguous(), value.contiguous(), table, interleaved, is_backward=True)
    return qkv


def _launch(
    qkv: Tensor, query: Tensor, key: Tensor, value: Tensor, table: Tensor, interleaved: bool, is_backward: bool
) -> None:
    dim, pairs = qkv.shape[2], table.shape[2]
    at_once = max(1, _PAIRS // triton.next_power_of_2(dim // 2))
    programs = sum(triton.cdiv(len(qkv) * part.shape[1], at_once) for part in (query, key, value))
    sizes = query.shape[1], key.shape[1], dim, pairs, at_once, *map(triton.next_power_of_2, (pairs, dim - 2 * pairs))
    _rotary[(programs,)](qkv, query, key, value, table.contiguous(), len(qkv), is_backward, interleaved, *sizes)


@triton.jit(do_not_specialize=["tokens"])
def _rotary(
    qkv: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    IS_BACKWARD: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REST_BLOCK: tl.constexpr,
) -> None:
    """A row is one head of one token. The programs take the queries' rows, then the keys', then the values'.

    A row starts with HALF pairs, and the rest of it is copied.
    """
    program, column = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    for part in tl.static_range(3 if KEYS else 1):
        heads, apart = QUERIES if part == 0 else KEYS, query if part == 0 else key if part == 1 else value
        if (program >= 0) & (program * ROWS < tokens * heads):
            row = program * ROWS + tl.arange(0, ROWS)[:, None]
            token, inside = (row // heads).to(tl.int64), (row < tokens * heads) & (column < HALF)
            head = row % heads + (0 if part == 0 else QUERIES + (part - 1) * KEYS)
            source = qkv + (token * (QUERIES + 2 * KEYS) + head) * DIM
            target = apart + row.to(tl.int64) * DIM
            if IS_BACKWARD:
                source, target = target, source
            if INTERLEAVED:
                both = tl.arange(0, 2 * BLOCK)[None, :]
                both_inside = (row < tokens * heads) & (both < 2 * HALF)
                first, second = tl.load(source + both, both_inside).to(tl.float32).reshape(ROWS, BLOCK, 2).split()
            else:
                first = tl.load(source + column, inside).to(tl.float32)
                second = tl.load(source + HALF + column, inside).to(tl.float32)
            if part < 2:
                cos = tl.load(table + token * 2 * HALF + column, inside)
                sin = tl.load(table + token * 2 * HALF + HALF + column, inside) * (-1 if IS_BACKWARD else 1)
                first, second = first * cos - second * sin, second * cos + first * sin
            if INTERLEAVED:
                tl.store(target + both, tl.interleave(first, second), both_inside)
            else:
                tl.store(target + column, first, inside)
                tl.store(target + HALF + column, second, inside)
            if DIM > 2 * HALF:
                rest = 2 * HALF + tl.arange(0, REST_BLOCK)[None, :]
                rest_inside = (row < tokens * heads) & (rest < DIM)
                tl.store(target + rest, tl.load(source + rest, rest_inside), rest_inside)
        program -= tl.cdiv(tokens * heads, ROWS)
