"""Causal grouped-query attention. tp cuts its matrices by heads, and sep cuts those heads again, as in Ulysses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor

from plait.layout.degrees import Layout
from plait.layout.heads import Heads
from plait.model.config import Config, Unsupported
from plait.model.parts import linear
from plait.model.parts.part import Cost, Forward, Parameter, Part, Scope, Sizes, cuts_of
from plait.model.parts.qk_norm import Normalise, QkNorm
from plait.model.parts.rotary import Rotary
from plait.ops.attention import attend, attend_with_dropout
from plait.ops.linear import Pass
from plait.ops.pointwise import SplitAndRotate
from plait.ops.widths import HeadShape, LinearShape, Widths
from plait.parallel.ulysses import HeadExchange

_SHRUNK_HIDDEN, _SHRUNK_DIM = 32, 16


@dataclass(frozen=True)
class Attention(Part):
    hidden: int
    query_heads: int
    kv_heads: int
    dim: int
    dropout: float
    rotary: Rotary | None
    window: int | None = None  # How many tokens a token sees, itself included.
    qk_norm: QkNorm | None = None
    scale: float | None = None  # Of the scores, if it is not 1 / sqrt(dim).
    qkv_bias: bool = False
    output_bias: bool = False

    @classmethod
    def of(cls, config: Config, rotary: Rotary | None, **options: Any) -> "Attention":
        """`options` are the fields from `window` on."""
        heads = config.num_attention_heads, config.num_key_value_heads
        if heads[0] % heads[1]:
            raise Unsupported("num_attention_heads that is not a multiple of num_key_value_heads")
        if (window := options.get("window")) is not None and window < 1:
            raise Unsupported(f"sliding_window = {window}")
        return cls(config.hidden_size, *heads, config.head_dim, config.attention_dropout, rotary, **options)

    def parameters(self, tp: int) -> Iterator[Parameter]:
        heads = self._divided(tp)
        query, kv = cuts_of([it.query for it in heads], self.dim), cuts_of([it.kv for it in heads], self.dim)
        outputs = {"self_attn.q_proj": query, "self_attn.k_proj": kv, "self_attn.v_proj": kv}
        yield from linear.column_parameters("qkv", self.hidden, outputs, self.qkv_bias)
        if self.qk_norm:
            yield from self.qk_norm.parameters(query, kv, self.dim)
        yield from linear.row_parameters("self_attn.o_proj", query, self.hidden, self.output_bias)

    def build(self, scope: Scope) -> Forward:
        tp, sep, norm = scope.mesh.tp, scope.mesh.sep, self.qk_norm
        projected, shares = self._heads(tp.size, sep.size, tp.index)
        exchange = HeadExchange(sep, projected, shares, scope.mesh.device)
        to_attended: list[Normalise] = [exchange.to_heads]
        if norm and norm.all_heads:
            to_attended.insert(0, norm.build_all_heads(scope, self._divided(tp.size)))
        elif norm:
            to_attended.append(norm.build_per_head(scope, shares[sep.index]))
        project = linear.column_linear(scope, "qkv", self.qkv_bias)
        attend_heads = self._build_core(scope, shares[sep.index])
        output = linear.row_linear(scope, "self_attn.o_proj", self.output_bias)

        def forward(x: Tensor, run: Pass) -> Tensor:
            x = project(x, run).unflatten(1, (-1, self.dim))
            for step in to_attended:
                x = step(x)
            return output(exchange.to_tokens(attend_heads(x, run)).flatten(1), run)

        return forward

    def _build_core(self, scope: Scope, heads: Heads) -> Forward:
        """From [all tokens, this rank's query, key and value heads, dim] to [all tokens, its query heads, dim]."""
        queries, keys = len(heads.query), len(heads.kv)
        table = scope.rotaries.index(self.rotary) if self.rotary else None
        kv_of_query = None if heads.regular else torch.tensor(heads.kv_of_query, device=scope.mesh.device)
        factor = 1 if self.scale is None else self.scale * self.dim**0.5  # The kernels divide by sqrt(dim).
        rescales = not math.isclose(factor, 1)

        def dropout_seed(origin: tuple[int, int], head: int) -> int:
            return xxhash.xxh3_64_intdigest(repr((scope.seed, origin, scope.layer, heads.query[head])).encode())

        def forward(qkv: Tensor, run: Pass) -> Tensor:
            if table is None:
                query, key, value = (x.contiguous() for x in qkv.split([queries, keys, keys], 1))
            else:
                query, key, value = SplitAndRotate.apply(qkv, run.angles[table], queries, keys)
            if rescales:
                query = query * factor
            if kv_of_query is not None:
                key, value = key.index_select(1, kv_of_query), value.index_select(1, kv_of_query)
            if self.dropout and run.training:
                return attend_with_dropout(query, key, value, run.batch, self.window, self.dropout, dropout_seed)
            return attend(query, key, value, run.batch, self.window, scope.seq_len)

        return forward

    def flops(self, seq_len: int) -> float:
        matmuls = 4 * self.hidden * (self.query_heads + self.kv_heads) * self.dim
        return matmuls + 4 * self._seen(seq_len) * self.query_heads * self.dim

    def cost(self, sizes: Sizes) -> Cost:
        projected, shares = self._heads(sizes.tp, sizes.sep, sizes.tp_index)
        heads, others = shares[sizes.sep_index], sizes.sep - 1
        queries, head = len(heads.query), sizes.segment * self.dim * sizes.itemsize  # One head of the segment.
        output = len(projected.query) * head
        # Unless it gets a copy, o_proj saves the very tensor that the attention kernel does.
        shared = 0 if others or sizes.copies_to_fp32 else output
        # The tp ranks add up two fp32 means for each token.
        means = 16 * sizes.segment * (sizes.tp - 1) // sizes.tp if self.qk_norm and self.qk_norm.all_heads else 0
        own = Cost(
            saved=self._saved(sizes, projected, heads) - shared,
            saved_less_in_fp8=-shared,
            attention_flops=4 * (self._seen(sizes.seq_len) - self._seen(1)) * queries * self.dim * sizes.tokens,
            heads=heads.fused,
            tp_forward=means,
            tp_backward=means,
            sep_calls=2,
            sep_forward=head * (sum(it.fused for it in shares) - heads.fused + others * queries),
            sep_backward=head * (len(projected.query) - queries + others * heads.fused),
        )
        return own.plus(linear.pair_cost(sizes, projected.fused * head, output))

    def _saved(self, sizes: Sizes, projected: Heads, heads: Heads) -> int:
        """Between the two linears."""
        on_cpu, tokens, queries = sizes.device == "cpu", sizes.tokens, len(heads.query)
        # In fp32 a GPU has no flash kernel, and the next best needs a KV head for each query head.
        keys = len(heads.kv) if heads.regular and (on_cpu or sizes.itemsize < 4) else queries
        # Queries, keys, values and the output, which the CPU has in fp32; and each query's log-sum-exp.
        size = 2 * (queries + keys) * tokens * self.dim * (4 if on_cpu else sizes.itemsize) + 4 * tokens * queries
        if self.qk_norm and self.qk_norm.all_heads:
            size += sizes.segment * (projected.fused * self.dim * sizes.itemsize + 8)
        elif self.qk_norm:
            size += tokens * (heads.fused * self.dim * sizes.itemsize + 4 * (queries + len(heads.kv)))
        if on_cpu and self.dropout:  # With no flash kernel for that, torch keeps every score.
            size += 3 * 4 * tokens * sizes.seq_len * queries
        if on_cpu and self.window and self.window < sizes.seq_len:  # The mask.
            size += 4 * sizes.seq_len**2
        return size

    def widths(self, sizes: Sizes) -> Widths:
        projected, shares = self._heads(sizes.tp, sizes.sep, sizes.tp_index)
        heads, norm, of_segment = shares[sizes.sep_index], self.qk_norm, partial(LinearShape, sizes.segment)
        shape = HeadShape(sizes.tokens, len(heads.query), len(heads.kv), self.dim)
        fused, queries = projected.fused * self.dim, len(projected.query) * self.dim
        return Widths(
            linears=(of_segment(fused, self.hidden), of_segment(self.hidden, queries)),
            head_norms=((shape, norm.eps, norm.offset),) if norm and not norm.all_heads else (),
            rotations=(shape,) if self.rotary else (),
            attentions=((shape, self.window if self.window and self.window < sizes.seq_len else None),),
        )

    def objection(self, layout: Layout) -> str | None:
        if (ranks := layout.tp * layout.sep) > self.query_heads:
            return f"tp x sep is {ranks}, but the model has only {self.query_heads} query heads"
        return None

    def shrunk(self, tp: int) -> dict[str, int]:
        """The heads stay, since they decide how it is cut."""
        hidden = _SHRUNK_HIDDEN + -_SHRUNK_HIDDEN % self.query_heads
        window = {"sliding_window": self.window} if self.window else {}
        return {"hidden_size": hidden, "head_dim": min(self.dim, _SHRUNK_DIM)} | window

    def _seen(self, seq_len: int) -> float:
        """The mean number of tokens that a token attends to."""
        window = min(self.window or seq_len, seq_len)
        return window * (1 - window / (2 * seq_len))

    def _divided(self, ranks: int) -> list[Heads]:
        return Heads.of(self.query_heads, self.kv_heads, ranks)

    def _heads(self, tp: int, sep: int, tp_index: int) -> tuple[Heads, list[Heads]]:
        """Those that a tp rank's matrices make, and those that each of its sep ranks attends with."""
        return self._divided(tp)[tp_index], self._divided(tp * sep)[tp_index * sep :][:sep]
