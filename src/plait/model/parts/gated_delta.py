"""Gated DeltaNet, the recurrent layer of Qwen3.5 and Qwen3-Next.

It is cut like attention: tp cuts its matrices by value heads, and sep exchanges tokens for a share of those heads. So a
rank runs whole documents, and no state has to cross a cut. A key head goes to every rank whose value heads use it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from plait.layout.degrees import Layout
from plait.layout.heads import Heads
from plait.layout.specs import TensorSpec
from plait.model.config import Config, Unsupported
from plait.model.parts import linear
from plait.model.parts.part import Cost, Cuts, Forward, Parameter, Part, Scope, Sizes, cuts_of
from plait.ops.delta import fla, plain
from plait.ops.delta.plain import DeltaWeights
from plait.ops.linear import Pass
from plait.ops.pointwise import InFp32
from plait.ops.widths import DeltaShape, LinearShape, Widths
from plait.parallel.ulysses import AllToAll

# In the order of `DeltaShape.columns`. z gates the output; b sets how much a token writes, and a the decay.
PROJECTIONS = tuple(f"linear_attn.in_proj_{letter}" for letter in "qkvzba")
CONVOLUTIONS = tuple(f"linear_attn.conv1d_{letter}" for letter in "qkv")
_FUSED, _OUTPUT = "linear_attn.in_proj", "linear_attn.out_proj"
_WEIGHTS = tuple(f"linear_attn.{name}" for name in ("conv1d.weight", "A_log", "dt_bias", "norm.weight"))
_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
_SHRUNK_KEY_DIM, _SHRUNK_VALUE_DIM = 8, 6


@dataclass(frozen=True)
class GatedDelta(Part):
    """In its `Heads`, `query` stands for the value heads, and `kv` for the queries and keys that they share."""

    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution.
    eps: float
    suits_cuda_graphs = False  # The kernels' grids depend on the documents' lengths.

    @classmethod
    def of(cls, config: Config) -> "GatedDelta":
        config.require(hidden_act=("silu", "swish"))
        sizes: list[int] = [getattr(config, f"linear_{name}") for name in _SIZES]
        for name, size in zip(_SIZES, sizes, strict=True):
            if size < 1:
                raise Unsupported(f"linear_{name} = {size}")
        key_heads, value_heads, key_dim, value_dim, taps = sizes
        if value_heads % key_heads:
            raise Unsupported("linear_num_value_heads that is not a multiple of linear_num_key_heads")
        return cls(config.hidden_size, key_heads, value_heads, key_dim, value_dim, taps, config.rms_norm_eps)

    def parameters(self, tp: int) -> Iterator[Parameter]:
        by_rank = [self._sections(heads.kv, heads.query) for heads in self._divided(tp)]
        cuts: list[Cuts] = [cuts_of([heads for heads, _ in its], its[0][1]) for its in zip(*by_rank, strict=True)]
        yield from linear.column_parameters(_FUSED, self.hidden, dict(zip(PROJECTIONS, cuts, strict=True)), False)
        convolution, a_log, dt_bias, norm = _WEIGHTS
        channels = zip(CONVOLUTIONS, cuts[:3], strict=True)
        filters = (TensorSpec(f"{name}.weight", (its[-1][1], 1, self.taps), 0, its) for name, its in channels)
        yield Parameter(convolution, tuple(filters))
        yield Parameter(a_log, (TensorSpec(a_log, (self.value_heads,), 0, cuts[-1]),), draw=_draw_a_log)
        yield Parameter.vector(dt_bias, self.value_heads, 1.0, cuts[-1])
        yield Parameter.vector(norm, self.value_dim, 1.0)
        yield from linear.row_parameters(_OUTPUT, cuts[2], self.hidden, False)

    def build(self, scope: Scope) -> Forward:
        tp, sep = scope.mesh.tp, scope.mesh.sep
        held, shares = self._heads(tp.size, sep.size, tp.index)
        columns = [self._columns(share, held) for share in shares]
        mine, shape = shares[sep.index], self._shape(shares[sep.index])
        is_as_held = sep.size == 1 and held.regular
        order = torch.from_numpy(np.concatenate(columns)).to(scope.mesh.device)
        widths, outputs = [len(its) for its in columns], [len(it.query) * self.value_dim for it in shares]
        channels = order.split(widths)[sep.index][: shape.channels]  # The convolution's rows lie as these columns do.
        heads = slice(mine.query.start - held.query.start, mine.query.stop - held.query.start)
        project, output = linear.column_linear(scope, _FUSED, False), linear.row_linear(scope, _OUTPUT, False)
        weights = [scope.weight(name) for name in _WEIGHTS]

        def exchange(x: Tensor, widths: list[int], to_heads: bool) -> Tensor:
            return AllToAll.apply(x[..., None], sep, widths, to_heads).flatten(1) if sep.size > 1 else x

        def forward(x: Tensor, run: Pass) -> Tensor:
            x, batch = project(x, run), run.batch
            convolution, a_log, dt_bias, norm = (InFp32.apply(x, weight) for weight in weights)
            if not is_as_held:
                x, convolution = exchange(x.index_select(1, order), widths, True), convolution.index_select(0, channels)
            learned = DeltaWeights(convolution[:, 0], a_log[heads], dt_bias[heads], norm)
            if fla.is_taken(x.device, x.dtype, shape):
                x = fla.gated_delta(x, learned, shape, batch.boundaries, batch.lengths)
            else:
                x = plain.gated_delta(x, learned, shape, batch.positions)
            return output(exchange(x, outputs, False), run)

        return forward

    def flops(self, seq_len: int) -> float:
        """Token by token, the rule reads the state twice and adds to it once."""
        (whole,) = self._divided(1)
        matmuls = 2 * self.hidden * (self._width(whole) + self.value_heads * self.value_dim)
        return matmuls + 6 * self.value_heads * self.key_dim * self.value_dim

    def cost(self, sizes: Sizes) -> Cost:
        held, shares = self._heads(sizes.tp, sizes.sep, sizes.tp_index)
        shape, others, column = self._shape(shares[sizes.sep_index]), sizes.sep - 1, sizes.segment * sizes.itemsize
        inputs, outputs = sum(shape.columns), shape.values * self.value_dim
        all_inputs, all_outputs = sum(sum(self._shape(it).columns) for it in shares), len(held.query) * self.value_dim
        has_kernels = fla.suits(sizes.device, sizes.itemsize, shape)
        saved, temporary = (fla if has_kernels else plain).memory(shape, sizes.tokens, sizes.itemsize)
        by_chunks = 6 * self.key_dim * self.value_dim + plain.CHUNK * (5 * self.key_dim + 3 * self.value_dim)
        own = Cost(
            saved=saved,
            temporary=temporary,
            attention_flops=by_chunks * shape.values * sizes.tokens,
            heads=shape.values,
            sep_calls=2,
            sep_forward=column * (all_inputs - inputs + others * outputs),
            sep_backward=column * (all_outputs - outputs + others * inputs),
        )
        return own.plus(linear.pair_cost(sizes, column * self._width(held), column * all_outputs))

    def widths(self, sizes: Sizes) -> Widths:
        held, shares = self._heads(sizes.tp, sizes.sep, sizes.tp_index)
        of_segment, outputs = partial(LinearShape, sizes.segment), len(held.query) * self.value_dim
        linears = of_segment(self._width(held), self.hidden), of_segment(self.hidden, outputs)
        return Widths(linears=linears, deltas=(self._shape(shares[sizes.sep_index]),))

    def objection(self, layout: Layout) -> str | None:
        if (ranks := layout.tp * layout.sep) > self.value_heads:
            return f"tp x sep is {ranks}, but the model's linear attention has only {self.value_heads} value heads"
        return None

    def shrunk(self, tp: int) -> dict[str, int]:
        """The heads stay, since they decide how it is cut."""
        return {
            "linear_key_head_dim": min(self.key_dim, _SHRUNK_KEY_DIM),
            "linear_value_head_dim": min(self.value_dim, _SHRUNK_VALUE_DIM),
        }

    def _divided(self, ranks: int) -> list[Heads]:
        return Heads.of(self.value_heads, self.key_heads, ranks)

    def _heads(self, tp: int, sep: int, tp_index: int) -> tuple[Heads, list[Heads]]:
        """Those that a tp rank's matrices make, and those that each of its sep ranks runs."""
        return self._divided(tp)[tp_index], self._divided(tp * sep)[tp_index * sep :][:sep]

    def _sections(self, keys: range, values: range) -> list[tuple[range, int]]:
        """For each of `PROJECTIONS`: its heads, and the width of one."""
        return [(keys, self.key_dim)] * 2 + [(values, self.value_dim)] * 2 + [(values, 1)] * 2

    def _width(self, held: Heads) -> int:
        return sum(len(heads) * width for heads, width in self._sections(held.kv, held.query))

    def _shape(self, share: Heads) -> DeltaShape:
        return DeltaShape(len(_keys(share)), len(share.query), self.key_dim, self.value_dim, self.taps, self.eps)

    def _columns(self, share: Heads, held: Heads) -> np.ndarray:
        """Which columns of the fused projection of `held` the rule needs for a `share` of those heads."""
        places, start = [], 0
        wanted = [_keys(share)] * 2 + [share.query] * 4
        for (heads, width), picked in zip(self._sections(held.kv, held.query), wanted, strict=True):
            places.append((start + (np.array(picked)[:, None] - heads.start) * width + np.arange(width)).flatten())
            start += len(heads) * width
        return np.concatenate(places)


def _keys(share: Heads) -> Sequence[int]:
    """The rule needs each key head to serve equally many value heads. If they do not, each value head gets a copy."""
    return share.kv if share.regular else [head // share.group for head in share.query]


def _draw_a_log(generator: np.random.Generator, count: int) -> np.ndarray:
    return np.log(generator.uniform(0.01, 16, count)).astype(np.float32)
