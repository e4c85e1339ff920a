"""Causal attention with what torch's kernels lack: a softcap, sinks, and heads wider than flash takes.

As in FlashAttention, only a block of scores exists at a time, and the backward pass makes them again from each query's
log-sum-exp. Tensors are [tokens, heads, dim]. `first` holds the first token that each token sees, and `reach` is an
upper bound on how many it sees. So nothing here needs the documents on the host, and a CUDA graph can capture it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.data.batch import MicroBatch
from plait.device.kernel import with_triton
from plait.ops.linear import Gradients
from plait.ops.widths import HeadShape
from plait.state.reducer import Weight

NO_SINK = -1e30  # A score that takes no share. It is finite, since -inf gives NaN when taken from itself.
_WIDEST_FLASH = 256
# The PyTorch forms take about so many scores at once, within these numbers of queries.
_SCORES, _FEWEST_ROWS, _MOST_ROWS = 1 << 24, 16, 256


class Sinks(NamedTuple):
    weight: Weight
    start: int  # Where the heads attended with start in it.


def is_blockwise(device: str, dim: int, changes_scores: bool) -> bool:
    return changes_scores or (device == "cuda" and dim > _WIDEST_FLASH)


def attend_blockwise(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: MicroBatch,
    window: int | None,
    softcap: float | None = None,
    sinks: Sinks | None = None,
) -> Tensor:
    reach = min(window or batch.longest, batch.longest)
    return _Blockwise.apply(query, key, value, first_seen(batch.positions, reach), reach, softcap, sinks)


def first_seen(positions: Tensor, reach: int) -> Tensor:
    return (torch.arange(len(positions), device=positions.device) - positions.clamp(max=reach - 1)).int()


def temporary_bytes(shape: HeadShape, reach: int, device: str) -> int:
    """What the backward pass holds besides its results. In PyTorch: four blocks of scores, and two fp32 sums."""
    if device == "cuda":
        return 4 * shape.tokens * shape.queries
    rows = min(_rows(shape.queries, reach), shape.tokens)
    scores = shape.queries * rows * min(rows + reach, shape.tokens)
    return 4 * (4 * scores + 2 * shape.tokens * shape.keys * shape.dim)


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        first: Tensor,
        reach: int,
        softcap: float | None,
        sinks: Sinks | None,
    ) -> Tensor:
        heads = query.shape[1]
        if sinks:
            scores = sinks.weight.value.narrow(0, sinks.start, heads).to(torch.float32, copy=True)
        else:
            scores = query.new_full((heads,), NO_SINK, dtype=torch.float32)
        attended, log_totals = blockwise_attention(query, key, value, scores, first, reach, softcap)
        ctx.save_for_backward(query, key, value, attended, log_totals, first)
        ctx.reach, ctx.softcap, ctx.sinks, ctx.scores = reach, softcap, sinks, scores
        return attended

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        *operands, log_totals, first = ctx.saved_tensors
        *gradients, along = blockwise_attention_backward(gradient, *operands, log_totals, first, ctx.reach, ctx.softcap)
        if (sinks := ctx.sinks) and sinks.weight.trains:  # A sink is a key whose value is zero.
            taken = ((ctx.scores[:, None] - log_totals).exp() * along).sum(1)
            sinks.weight.gradient.narrow(0, sinks.start, len(taken)).sub_(taken)
            sinks.weight.gradient_ready()
        return *gradients, None, None, None, None


@with_triton("attention")
def blockwise_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, first: Tensor, reach: int, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """The output; and as [heads, tokens], the log-sum-exp of each query's scores and its head's sink."""
    attended, log_totals = query.new_empty(query.shape), sinks.new_empty(len(sinks), len(query))
    for rows, seen, scores, _ in _blocks(query, key, first, reach, softcap):
        log_totals[:, rows] = scores.logsumexp(2).logaddexp(sinks[:, None])
        weights = scores.sub_(log_totals[:, rows, None]).exp_()
        attended[rows] = _to_queries(weights, value[seen])
    return attended, log_totals


@with_triton("attention")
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
    """The gradients of query, key and value; and as [heads, tokens], each output's dot product with its gradient."""
    of_query, along = query.new_empty(query.shape), torch.empty_like(log_totals)
    of_key, of_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
    for rows, seen, scores, slopes in _blocks(query, key, first, reach, softcap):
        along[:, rows] = (gradient[rows].float() * attended[rows]).sum(2).T
        weights = scores.sub_(log_totals[:, rows, None]).exp_()
        of_scores = _products(gradient[rows], value[seen]).sub_(along[:, rows, None]).mul_(weights).mul_(slopes)
        of_query[rows] = _to_queries(of_scores, key[seen])
        of_key[seen] += _to_keys(of_scores, query[rows], key.shape[1])
        of_value[seen] += _to_keys(weights, gradient[rows], key.shape[1])
    return of_query, of_key.to(key.dtype), of_value.to(value.dtype), along


def _blocks(
    query: Tensor, key: Tensor, first: Tensor, reach: int, softcap: float | None
) -> Iterator[tuple[slice, slice, Tensor, Tensor | float]]:
    """Some queries, the keys that they may see, their masked scores, and those scores' slopes in the dot products."""
    places, step = torch.arange(len(query), device=query.device), _rows(query.shape[1], reach)
    scale = query.shape[2] ** -0.5
    for start in range(0, len(query), step):
        rows, seen = slice(start, start + step), slice(max(0, start - reach + 1), start + step)
        scores = _products(query[rows], key[seen]).mul_(scale)
        slopes: Tensor | float = scale
        if softcap:
            slopes = (1 - scores.div_(softcap).tanh_().square()).mul_(scale)
            scores.mul_(softcap)
        is_hidden = (places[seen] < first[rows, None]) | (places[seen] > places[rows, None])
        yield rows, seen, scores.masked_fill_(is_hidden, -torch.inf), slopes


def _rows(heads: int, reach: int) -> int:
    return max(_FEWEST_ROWS, min(_MOST_ROWS, _SCORES // (heads * reach)))


# The three products of grouped-query attention, in fp32. Scores are [query heads, queries, keys]. In the formulas, h is
# a KV head and g a query head of its group.


def _products(of_queries: Tensor, of_keys: Tensor) -> Tensor:
    grouped = of_queries.float().unflatten(1, (of_keys.shape[1], -1))
    return torch.einsum("qhgd,khd->hgqk", grouped, of_keys.float()).flatten(0, 1)


def _to_queries(scores: Tensor, of_keys: Tensor) -> Tensor:
    return torch.einsum("hgqk,khd->qhgd", scores.unflatten(0, (of_keys.shape[1], -1)), of_keys.float()).flatten(1, 2)


def _to_keys(scores: Tensor, of_queries: Tensor, kv_heads: int) -> Tensor:
    grouped = of_queries.float().unflatten(1, (kv_heads, -1))
    return torch.einsum("hgqk,qhgd->khd", scores.unflatten(0, (kv_heads, -1)), grouped)
