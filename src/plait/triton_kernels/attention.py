"""Blockwise attention, after FlashAttention-2. Blocks run over the packed row, and `first` keeps documents apart.

A program owns one block of one head's tokens, and passes over the tokens that those meet. Since the queries' and the
keys' gradients have a kernel each, no two programs add to one element, and the results are deterministic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.triton_kernels.softcap import tanh

# By the bytes of one head of one token: the tokens that a program owns, those that it passes at once, and its warps.
# They are chosen to fit the registers, and the 99 KiB of shared memory that consumer cards have.
_FORWARD = {128: (128, 64, 8), 256: (128, 64, 8), 512: (64, 32, 8), 1024: (32, 16, 8), 2048: (16, 16, 8)}
_BACKWARD = {128: (128, 32, 8), 256: (64, 32, 8), 512: (32, 32, 8), 1024: (16, 16, 8), 2048: (16, 16, 8)}


def blockwise_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, first: Tensor, reach: int, softcap: float | None
) -> tuple[Tensor, Tensor]:
    (tokens, heads, _), sizes = query.shape, _sizes(query, key, softcap, _FORWARD)
    attended, log_totals = query.new_empty(query.shape), sinks.new_empty(heads, tokens)
    operands = (x.contiguous() for x in (query, key, value))
    _attend[triton.cdiv(tokens, sizes["OWNED"]), heads](*operands, sinks, first, attended, log_totals, tokens, **sizes)
    return attended, log_totals


def blockwise_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attended: Tensor,
    log_totals: Tensor,
    first: Tensor,
    reach: int,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (tokens, heads, _), sizes = query.shape, _sizes(query, key, softcap, _BACKWARD)
    of_query, of_key, of_value = (x.new_empty(x.shape) for x in (query, key, value))
    along, blocks = torch.empty_like(log_totals), triton.cdiv(tokens, sizes["OWNED"])
    operands = *(x.contiguous() for x in (gradient, query, key, value)), log_totals, along, first
    _query_gradient[blocks, heads](*operands, attended, of_query, tokens, **sizes)
    # `first` never falls, so this is the first query after each key that does not see it.
    stops = torch.searchsorted(first, torch.arange(tokens, device=first.device).int(), right=True, out_int32=True)
    _kv_gradients[blocks, key.shape[1]](*operands, stops, of_key, of_value, tokens, **sizes)
    return of_query, of_key, of_value, along


def _sizes(query: Tensor, key: Tensor, softcap: float | None, tilings: dict[int, tuple[int, int, int]]) -> dict:
    block = max(16, triton.next_power_of_2(query.shape[2]))
    owned, passed, warps = tilings[min(max(block * query.itemsize, min(tilings)), max(tilings))]
    shapes = {"HEADS": query.shape[1], "KV_HEADS": key.shape[1], "DIM": query.shape[2], "SOFTCAP": softcap}
    return shapes | {"OWNED": owned, "PASSED": passed, "BLOCK": block, "num_warps": warps, "num_stages": 2}


@triton.jit
def _places(
    rows: tl.tensor, head: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of one head of some tokens, and which of them exist."""
    column = tl.arange(0, BLOCK)[None, :]
    return (rows[:, None].to(tl.int64) * HEADS + head) * DIM + column, (rows[:, None] < tokens) & (column < DIM)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def _scores(
    left: tl.tensor, right: tl.tensor, visible: tl.tensor, DIM: tl.constexpr, SOFTCAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Masked, and the softcap's slope at them."""
    scores, slopes = _dot(left, tl.trans(right)), 1.0
    if SOFTCAP is None:
        scores *= DIM**-0.5
    else:
        squashed = tanh(scores * (DIM**-0.5 / SOFTCAP))
        scores, slopes = squashed * SOFTCAP, 1 - squashed * squashed
    return tl.where(visible, scores, -float("inf")), slopes


@triton.jit(do_not_specialize=["tokens"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sinks: tl.tensor,
    first: tl.tensor,
    attended: tl.tensor,
    log_totals: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    OWNED: tl.constexpr,
    PASSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Later queries see more keys, so they start first.
    start, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWNED, tl.program_id(1)
    rows = start + tl.arange(0, OWNED)
    at, inside = _places(rows, head, tokens, HEADS, DIM, BLOCK)
    queries, firsts = tl.load(query + at, inside, 0), tl.load(first + rows, rows < tokens, 0)
    # The running softmax starts from the sink.
    largest, total = tl.zeros((OWNED,), tl.float32) + tl.load(sinks + head), tl.full((OWNED,), 1, tl.float32)
    output = tl.zeros((OWNED, BLOCK), tl.float32)
    for passed in range(tl.load(first + start), tl.minimum(start + OWNED, tokens), PASSED):
        seen = passed + tl.arange(0, PASSED)
        kv_at, kv_inside = _places(seen, head // (HEADS // KV_HEADS), tokens, KV_HEADS, DIM, BLOCK)
        visible = (seen[None, :] >= firsts[:, None]) & (seen[None, :] <= rows[:, None])
        scores, _ = _scores(queries, tl.load(key + kv_at, kv_inside, 0), visible, DIM, SOFTCAP)
        grown = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - grown[:, None]), tl.exp(largest - grown)
        output = _dot(weights, tl.load(value + kv_at, kv_inside, 0), output * shrink[:, None])
        largest, total = grown, total * shrink + tl.sum(weights, 1)
    tl.store(attended + at, output / total[:, None], inside)
    tl.store(log_totals + head * tokens + rows, largest + tl.log(total), rows < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _query_gradient(
    gradient: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_totals: tl.tensor,
    along: tl.tensor,
    first: tl.tensor,
    attended: tl.tensor,
    of_query: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    OWNED: tl.constexpr,
    PASSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """It also writes `along`, which the keys' kernel reads."""
    start, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * OWNED, tl.program_id(1)
    rows = start + tl.arange(0, OWNED)
    at, inside = _places(rows, head, tokens, HEADS, DIM, BLOCK)
    queries, gradients = tl.load(query + at, inside, 0), tl.load(gradient + at, inside, 0)
    firsts, logs = tl.load(first + rows, rows < tokens, 0), tl.load(log_totals + head * tokens + rows, rows < tokens, 0)
    alongs = tl.sum(gradients.to(tl.float32) * tl.load(attended + at, inside, 0).to(tl.float32), 1)
    tl.store(along + head * tokens + rows, alongs, rows < tokens)
    total = tl.zeros((OWNED, BLOCK), tl.float32)
    for passed in range(tl.load(first + start), tl.minimum(start + OWNED, tokens), PASSED):
        seen = passed + tl.arange(0, PASSED)
        kv_at, kv_inside = _places(seen, head // (HEADS // KV_HEADS), tokens, KV_HEADS, DIM, BLOCK)
        keys, values = tl.load(key + kv_at, kv_inside, 0), tl.load(value + kv_at, kv_inside, 0)
        visible = (seen[None, :] >= firsts[:, None]) & (seen[None, :] <= rows[:, None])
        scores, slopes = _scores(queries, keys, visible, DIM, SOFTCAP)
        of_weights = _dot(gradients, tl.trans(values))
        total = _dot(tl.exp(scores - logs[:, None]) * (of_weights - alongs[:, None]) * slopes, keys, total)
    tl.store(of_query + at, total * DIM**-0.5, inside)


@triton.jit(do_not_specialize=["tokens"])
def _kv_gradients(
    gradient: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_totals: tl.tensor,
    along: tl.tensor,
    first: tl.tensor,
    stops: tl.tensor,
    of_key: tl.tensor,
    of_value: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    OWNED: tl.constexpr,
    PASSED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Here scores are [keys, queries]."""
    start, kv_head = tl.program_id(0) * OWNED, tl.program_id(1)
    seen = start + tl.arange(0, OWNED)
    kv_at, kv_inside = _places(seen, kv_head, tokens, KV_HEADS, DIM, BLOCK)
    keys, values = tl.load(key + kv_at, kv_inside, 0), tl.load(value + kv_at, kv_inside, 0)
    own_stops = tl.load(stops + seen, seen < tokens, 0)
    key_total, value_total = tl.zeros((OWNED, BLOCK), tl.float32), tl.zeros((OWNED, BLOCK), tl.float32)
    for member in range(HEADS // KV_HEADS):
        head = kv_head * (HEADS // KV_HEADS) + member
        for passed in range(start, tl.max(own_stops, 0), PASSED):
            rows = passed + tl.arange(0, PASSED)
            at, inside = _places(rows, head, tokens, HEADS, DIM, BLOCK)
            queries, gradients = tl.load(query + at, inside, 0), tl.load(gradient + at, inside, 0)
            logs = tl.load(log_totals + head * tokens + rows, rows < tokens, 0)
            alongs = tl.load(along + head * tokens + rows, rows < tokens, 0)
            visible = (rows[None, :] >= seen[:, None]) & (rows[None, :] < own_stops[:, None])
            scores, slopes = _scores(keys, queries, visible, DIM, SOFTCAP)
            weights, of_weights = tl.exp(scores - logs[None, :]), _dot(values, tl.trans(gradients))
            value_total = _dot(weights, gradients, value_total)
            key_total = _dot(weights * (of_weights - alongs[None, :]) * slopes, queries, key_total)
    tl.store(of_key + kv_at, key_total * DIM**-0.5, kv_inside)
    tl.store(of_value + kv_at, value_total, kv_inside)
