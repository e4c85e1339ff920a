"""What all kinds of attention do between their linears. tp cuts the heads, and sep cuts those again, as in Ulysses."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from plait.layout.degrees import Layout
from plait.layout.heads import Heads
from plait.layout.specs import TensorSpec
from plait.model.config import Unsupported
from plait.model.parts.part import Cost, Parameter, Part, Scope, Sizes, cuts_of
from plait.model.parts.rotary import Rotary
from plait.ops.attention import attend, attend_with_dropout
from plait.ops.blockwise_attention import Sinks, attend_blockwise, is_blockwise, temporary_bytes
from plait.ops.linear import Pass
from plait.ops.pointwise import SplitAndRotate
from plait.ops.widths import BlockwiseShape, HeadShape, RotaryShape, Widths

_SINKS = "self_attn.sinks"
_SHRUNK_HIDDEN = 32


@dataclass(frozen=True)
class AttentionCore(Part):
    """A subclass adds the linears that make the queries, keys and values, and the one that reads the result."""

    hidden: int
    query_heads: int
    kv_heads: int
    dim: int
    dropout: float
    rotary: Rotary | None
    window: int | None = None  # How many tokens a token sees, itself included.
    scale: float | None = None  # Of the scores, if it is not 1 / sqrt(dim).
    softcap: float | None = None  # Scores become `softcap * tanh(score / softcap)`.
    sinks: bool = False  # Each head learns one more score, which takes its share of the softmax and has no value.
    # A rate and a period. Queries are scaled by `1 + rate * log(1 + position // period)`.
    query_growth: tuple[float, int] | None = None
    initializer_range: float = 0  # From scratch, the sinks are drawn as the matrices are.

    def __post_init__(self) -> None:
        if self.query_heads % self.kv_heads:
            raise Unsupported("num_attention_heads that is not a multiple of num_key_value_heads")
        if self.window is not None and self.window < 1:
            raise Unsupported(f"sliding_window = {self.window}")
        if self.softcap is not None and self.softcap <= 0:
            raise Unsupported(f"attn_logit_softcapping = {self.softcap}")
        if self.dropout and (self.softcap or self.sinks):
            raise Unsupported(f"attention_dropout = {self.dropout} with {'sinks' if self.sinks else 'a softcap'}")

    def objection(self, layout: Layout) -> str | None:
        if (ranks := layout.tp * layout.sep) > self.query_heads:
            return f"tp x sep is {ranks}, but the model has only {self.query_heads} query heads"
        return None

    def shrunk(self, tp: int) -> dict[str, int]:
        """The heads stay, since they decide how it is cut."""
        hidden = _SHRUNK_HIDDEN + -_SHRUNK_HIDDEN % self.query_heads
        return {"hidden_size": hidden} | ({"sliding_window": self.window} if self.window else {})

    def _core_parameters(self, tp: int) -> Iterator[Parameter]:
        def draw(generator: np.random.Generator, count: int) -> np.ndarray:
            return generator.standard_normal(count, np.float32) * np.float32(self.initializer_range)

        if self.sinks:
            cuts = cuts_of([it.query for it in self._divided(tp)])
            yield Parameter(_SINKS, (TensorSpec(_SINKS, (self.query_heads,), 0, cuts),), draw=draw)

    def _build_rotation(self, scope: Scope, queries: int, keys: int) -> Callable[[Tensor, Pass], tuple[Tensor, ...]]:
        """From [all tokens, this rank's query, key and value heads, dim] to those three, each on its own."""
        if not self.rotary:
            return lambda qkv, run: tuple(x.contiguous() for x in qkv.split([queries, keys, keys], 1))
        table, interleaved = scope.rotaries.index(self.rotary), self.rotary.interleaved
        return lambda qkv, run: SplitAndRotate.apply(qkv, run.angles[table], queries, keys, interleaved)

    def _build_attention(self, scope: Scope) -> Callable[..., Tensor]:
        """From rotated queries, keys and values, and the `Pass`, to [all tokens, this rank's query heads, dim]."""
        mesh = scope.mesh
        projected, shares = self._heads(mesh.tp.size, mesh.sep.size, mesh.tp.index)
        heads = shares[mesh.sep.index]
        kv_of_query = None if heads.regular else torch.tensor(heads.kv_of_query, device=mesh.device)
        sinks = Sinks(scope.weight(_SINKS), heads.query.start - projected.query.start) if self.sinks else None
        blockwise = self._is_blockwise(mesh.device.type)

        def dropout_seed(origin: tuple[int, int], head: int) -> int:
            return xxhash.xxh3_64_intdigest(repr((scope.seed, origin, scope.layer, heads.query[head])).encode())

        def forward(query: Tensor, key: Tensor, value: Tensor, run: Pass) -> Tensor:
            query = self._scaled(query, run.batch.positions, scope.seq_len)
            if kv_of_query is not None:
                key, value = key.index_select(1, kv_of_query), value.index_select(1, kv_of_query)
            if self.dropout and run.training:
                return attend_with_dropout(query, key, value, run.batch, self.window, self.dropout, dropout_seed)
            if blockwise:
                return attend_blockwise(query, key, value, run.batch, self.window, self.softcap, sinks)
            return attend(query, key, value, run.batch, self.window, scope.seq_len)

        return forward

    def _scaled(self, query: Tensor, positions: Tensor, seq_len: int) -> Tensor:
        factor = 1 if self.scale is None else self.scale * self.dim**0.5  # The kernels divide by sqrt(dim).
        if self.query_growth and self.query_growth[1] < seq_len:
            rate, period = self.query_growth
            factors = factor * (1 + rate * (positions // period).log1p())
            return (query * factors[:, None, None]).to(query.dtype)
        return query if math.isclose(factor, 1) else query * factor

    def _core_cost(self, sizes: Sizes, *, kv_copies: int = 2, output_dim: int, output_is_copied: bool) -> Cost:
        """Of the exchanges and the kernel. The row linear's input is counted with that linear.

        Each KV head is sent `kv_copies` times. Unless something copies the kernel's output on its way, the row
        linear saves that very tensor.
        """
        projected, shares = self._heads(sizes.tp, sizes.sep, sizes.tp_index)
        heads, others, blockwise = shares[sizes.sep_index], sizes.sep - 1, self._is_blockwise(sizes.device)
        queries, fused = len(heads.query), [len(it.query) + kv_copies * len(it.kv) for it in shares]
        head, output = (sizes.segment * dim * sizes.itemsize for dim in (self.dim, output_dim))  # Of the segment.
        is_copied = output_is_copied or others or (sizes.copies_to_fp32 and not blockwise)
        shared = 0 if is_copied else queries * output
        return Cost(
            saved=self._saved_by_kernel(sizes, heads, borrows=not kv_copies) - shared,
            saved_less_in_fp8=-shared,
            temporary=temporary_bytes(self._shape(sizes), self._reach(sizes.seq_len), sizes.device) if blockwise else 0,
            attention_flops=4 * (self._seen(sizes.seq_len) - self._seen(1)) * queries * self.dim * sizes.tokens,
            heads=heads.fused,
            sep_calls=2,
            sep_forward=head * (sum(fused) - fused[sizes.sep_index]) + output * others * queries,
            sep_backward=output * (len(projected.query) - queries) + head * others * fused[sizes.sep_index],
        )

    def _saved_by_kernel(self, sizes: Sizes, heads: Heads, *, borrows: bool) -> int:
        """Queries, keys, values and the output; and each query's log-sum-exp."""
        tokens, queries, blockwise = sizes.tokens, len(heads.query), self._is_blockwise(sizes.device)
        by_torch_on_cpu = sizes.device == "cpu" and not blockwise  # That works in fp32.
        # In fp32 a GPU has no flash kernel, and the next best needs a KV head for each query head.
        takes_groups = blockwise or sizes.device == "cpu" or sizes.itemsize < 4
        keys, itemsize = queries, 4 if by_torch_on_cpu else sizes.itemsize
        if heads.regular and takes_groups:  # Another layer's keys and values are counted there, if they are not copied.
            keys = 0 if borrows and itemsize == sizes.itemsize else len(heads.kv)
        size = 2 * (queries + keys) * tokens * self.dim * itemsize
        if by_torch_on_cpu and self.dropout:  # With no flash kernel for that, torch keeps every score.
            size += 3 * 4 * tokens * sizes.seq_len * queries
        if by_torch_on_cpu and self._reach(sizes.seq_len) < sizes.seq_len:  # The mask.
            size += 4 * sizes.seq_len**2
        return size + 4 * tokens * (queries + blockwise)  # That also keeps the first token that each sees.

    def _core_widths(self, sizes: Sizes, rotated: HeadShape) -> Widths:
        rotations = (RotaryShape(rotated, self.rotary.dim, self.rotary.interleaved),) if self.rotary else ()
        shape, reach = self._shape(sizes), self._reach(sizes.seq_len)
        if self._is_blockwise("cuda"):
            return Widths(rotations=rotations, blockwise=(BlockwiseShape(shape, reach, self.softcap),))
        return Widths(rotations=rotations, attentions=((shape, reach if reach < sizes.seq_len else None),))

    def _is_blockwise(self, device: str) -> bool:
        return is_blockwise(device, self.dim, bool(self.softcap or self.sinks)) and not self.dropout

    def _shape(self, sizes: Sizes) -> HeadShape:
        """As the kernel gets them."""
        heads = self._heads(sizes.tp, sizes.sep, sizes.tp_index)[1][sizes.sep_index]
        return HeadShape(sizes.tokens, len(heads.query), len(heads.kv if heads.regular else heads.query), self.dim)

    def _reach(self, seq_len: int) -> int:
        """The most tokens that a token attends to."""
        return min(self.window or seq_len, seq_len)

    def _seen(self, seq_len: int) -> float:
        """The mean number of them."""
        return self._reach(seq_len) * (1 - self._reach(seq_len) / (2 * seq_len))

    def _divided(self, ranks: int) -> list[Heads]:
        return Heads.of(self.query_heads, self.kv_heads, ranks)

    def _heads(self, tp: int, sep: int, tp_index: int) -> tuple[Heads, list[Heads]]:
        """Those that a tp rank's matrices make, and those that each of its sep ranks attends with."""
        return self._divided(tp)[tp_index], self._divided(tp * sep)[tp_index * sep :][:sep]
