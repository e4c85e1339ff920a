"""RMS norms of attention's queries and keys, before they are rotated."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.layout.heads import Heads
from plait.model.parts.part import Cost, Cuts, Parameter, Scope, Sizes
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
    values: bool = False  # Each value head is normalised too, with no weight.

    def parameters(self, shares: Sequence[Cuts], dim: int) -> Iterator[Parameter]:
        """`shares` are the tp ranks' of the queries, and of the keys if the layer makes any."""
        for name, cuts in zip(_NAMES, shares, strict=False):
            size, held = (cuts[-1][1], cuts) if self.all_heads else (dim, ())
            yield Parameter.vector(name, size, 1.0 - self.offset, held)

    def cost(self, sizes: Sizes, projected: Heads, heads: Heads, dim: int, kv_copies: int) -> Cost:
        """It saves its input, and the reciprocal of each root mean square."""
        if self.all_heads:
            means = 16 * sizes.segment * (sizes.tp - 1) // sizes.tp  # The tp ranks add up two in fp32 for each token.
            saved = sizes.segment * (projected.fused * dim * sizes.itemsize + 8)
            return Cost(saved=saved, tp_forward=means, tp_backward=means)
        fused, normed = (len(heads.query) + copies * len(heads.kv) for copies in (kv_copies, min(kv_copies, 1)))
        return Cost(saved=sizes.tokens * (fused * dim * sizes.itemsize + 4 * normed))

    def build_per_head(self, scope: Scope, heads: Heads, kv_copies: int) -> Normalise:
        """The queries come with keys and values, or with one tensor that it makes into both, or alone."""
        counts = [len(heads.query), *[len(heads.kv)] * kv_copies]
        weights = [scope.weight(name) for name in _NAMES[: len(counts)]]

        def weightless(value: Tensor) -> Tensor:
            return F.rms_norm(value, value.shape[2:], eps=self.eps)

        def normalise(qkv: Tensor) -> Tensor:
            parts = qkv.split(counts, 1)
            weighted = zip(parts, weights, strict=False)
            normed = [AddAndNorm.apply(x, None, weight, self.eps, self.offset)[1] for x, weight in weighted]
            if not kv_copies:
                return normed[0]
            return torch.cat((*normed, pointwise(weightless, parts[-1]) if self.values else parts[-1]), 1)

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
