"""Ulysses sequence parallelism (--sep): an all-to-all before and after attention exchanges tokens for heads."""

from typing import Any

import torch
from torch import Tensor

from plait.layout.heads import Heads
from plait.parallel.group import Group


class HeadExchange:
    """`held` are the heads of this tensor-parallel rank, and `shares` those that each of its sep ranks attends with.

    Fused heads are the query heads, then `kv_copies` runs of the KV heads: as a rule, the keys and the values.
    """

    def __init__(
        self, group: Group, held: Heads, shares: list[Heads], device: torch.device, kv_copies: int = 2
    ) -> None:
        self._group = group
        self._fused = [len(share.query) + kv_copies * len(share.kv) for share in shares]
        self._queries = [len(share.query) for share in shares]
        # A KV head that two ranks need stands here twice, and autograd sums its two gradients.
        places = (share.places_in(held)[:count] for share, count in zip(shares, self._fused, strict=True))
        self._order = torch.tensor([place for its in places for place in its], device=device)

    def to_heads(self, qkv: Tensor) -> Tensor:
        """[my tokens, all fused heads, dim] to [all tokens, my fused heads, dim], in one all-to-all."""
        if self._group.size == 1:
            return qkv
        return AllToAll.apply(qkv.index_select(1, self._order), self._group, self._fused, True)

    def to_tokens(self, attended: Tensor) -> Tensor:
        """[all tokens, my query heads, dim] to [my tokens, all query heads, dim]."""
        if self._group.size == 1:
            return attended
        return AllToAll.apply(attended, self._group, self._queries, False)


class AllToAll(torch.autograd.Function):
    """The gradient of the exchange in one direction is the exchange in the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, heads: list[int], to_heads: bool) -> Tensor:
        ctx.group, ctx.heads, ctx.reverse = group, heads, _to_tokens if to_heads else _to_heads
        return (_to_heads if to_heads else _to_tokens)(x, group, heads)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.reverse(gradient, ctx.group, ctx.heads), None, None, None


def _to_heads(x: Tensor, group: Group, heads: list[int]) -> Tensor:
    tokens, _, dim = x.shape
    sizes = [tokens * count * dim for count in heads]
    outgoing = x.new_empty(x.numel())
    for packed, share in zip(outgoing.split(sizes), x.split(heads, 1), strict=True):
        packed.view(share.shape).copy_(share)
    return group.all_to_all(outgoing, sizes, [sizes[group.index]] * group.size).view(-1, heads[group.index], dim)


def _to_tokens(x: Tensor, group: Group, heads: list[int]) -> Tensor:
    tokens, dim = len(x) // group.size, x.shape[2]
    sizes = [tokens * count * dim for count in heads]
    incoming = group.all_to_all(x.contiguous().view(-1), [sizes[group.index]] * group.size, sizes)
    return torch.cat([share.view(tokens, -1, dim) for share in incoming.split(sizes)], 1)
