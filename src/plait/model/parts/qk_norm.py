"""RMS norms of attention's queries and keys, before they are rotated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from plait.layout.heads import Heads
from plait.model.parts.part import Cuts, Parameter, Scope
from plait.ops.pointwise import AddAndNorm, SumOverRanks, pointwise

_NAMES = "self_attn.q_norm.weight", "self_attn.k_norm.weight"
Normalise = Callable[[Tensor], Tensor]  # Of [tokens, query, key and value heads, dim].


@dataclass(frozen=True)
class QkNorm:
    """Each head is normalised alone, by one weight that all heads share.

    With `all_heads`, a token's queries are normalised as one vector, and so are its keys, by a weight as long.
    """

    eps: float
    offset: float = 0  # It scales by `offset + weight`.
    all_heads: bool = False

    def parameters(self, query: Cuts, kv: Cuts, dim: int) -> Iterator[Parameter]:
        for name, cuts in zip(_NAMES, (query, kv), strict=True):
            size, held = (cuts[-1][1], cuts) if self.all_heads else (dim, ())
            yield Parameter.vector(name, size, 1.0 - self.offset, held)

    def build_per_head(self, scope: Scope, heads: Heads) -> Normalise:
        of_query, of_key = map(scope.weight, _NAMES)
        counts = [len(heads.query), len(heads.kv), len(heads.kv)]

        def normalise(qkv: Tensor) -> Tensor:
            query, key, value = qkv.split(counts, 1)
            query = AddAndNorm.apply(query, None, of_query, self.eps, self.offset)[1]
            key = AddAndNorm.apply(key, None, of_key, self.eps, self.offset)[1]
            return torch.cat((query, key, value), 1)

        return normalise

    def build_all_heads(self, scope: Scope, by_tp_rank: list[Heads]) -> Normalise:
        """It runs before sep cuts the heads, so only the tp ranks have to add up their squares."""
        tp, (of_query, of_key) = scope.mesh.tp, map(scope.weight, _NAMES)
        heads, last = by_tp_rank[tp.index], by_tp_rank[-1]
        counts = [len(heads.query), len(heads.kv), len(heads.kv)]
        # A KV head that several ranks hold must count once, so the first of them counts it.
        counted = by_tp_rank[tp.index - 1].kv.stop - heads.kv.start if tp.index else 0

        def mean_squares(query: Tensor, key: Tensor) -> Tensor:
            of_queries, of_keys = query.square().mean(2).sum(1), key[:, counted:].square().mean(2).sum(1)
            return torch.stack((of_queries / last.query.stop, of_keys / last.kv.stop), 1)

        def scale(x: Tensor, mean_square: Tensor, weight: Tensor) -> Tensor:
            return x * (mean_square[:, None, None] + self.eps).rsqrt() * (self.offset + weight).view(x.shape[1:])

        def normalise(qkv: Tensor) -> Tensor:
            query, key, value = qkv.split(counts, 1)
            means = SumOverRanks.apply(pointwise(mean_squares, query, key, dtype=torch.float32), tp)
            query, key = pointwise(scale, query, means[:, 0], of_query), pointwise(scale, key, means[:, 1], of_key)
            return torch.cat((query, key, value), 1)

        return normalise
