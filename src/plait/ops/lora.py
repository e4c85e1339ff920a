"""A linear layer as a part uses it: its weight, which may be frozen in part, and its LoRA adapters.

An adapter is two narrow linear layers, A and B. Under tp only their narrow middle is gathered or summed, so that A and
B both work on what a rank has at hand.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.ops.dropout import dropout, token_keys
from plait.ops.linear import ColumnLinear, GatherTokens, Gradients, Pass, RowLinear, SkippedRowLinear
from plait.ops.matmuls import Kept, Matmuls, add_matmul, matmul
from plait.parallel.group import Group
from plait.state.reducer import Weight


class Up(NamedTuple):
    """One adapter's B."""

    weight: Weight
    ranks: slice  # Its A, among the stacked ones.
    outputs: slice  # Of the fused linear.
    scale: float


class Masks(NamedTuple):
    """Of dropout. As in peft, each adapter has its own."""

    rate: float
    seed: int
    input_keys: Sequence[Tensor]  # For each adapter, of the inputs that this rank has.
    tp: Group


class Adapters(NamedTuple):
    """Of one fused linear. Their A are stacked, so that one matmul reads the input for all."""

    down: Weight
    ups: Sequence[Up]
    masks: Masks | None


class Linear(NamedTuple):
    blocks: Sequence[Weight]  # Of its outputs. There are several only if some are frozen and some train.
    adapters: Adapters | None = None

    def column(self, x: Tensor, run: Pass) -> Tensor:
        """See `ColumnLinear`."""
        products = [ColumnLinear.apply(x, block, run) for block in self.blocks]
        output = torch.cat(products, 1) if products[1:] else products[0]
        if not self.adapters:
            return output
        down, up = _passes(self.adapters, run, len(x))
        middle = ColumnLinear.apply(x, self.adapters.down, replace(down, tp=Group()))
        middle = GatherTokens.apply(middle, run.tp) if run.tp.size > 1 else middle
        return _AddUps.apply(output, middle, self.adapters.ups, up, False)

    def row(self, x: Tensor, run: Pass, *, skip: bool = False) -> Tensor:
        """See `RowLinear`. If `skip`, nothing will read the result."""
        (weight,) = self.blocks
        output = (SkippedRowLinear if skip else RowLinear).apply(x, weight, run)
        if not self.adapters:
            return output
        down, up = _passes(self.adapters, run, len(x))
        return _AddUps.apply(output, RowLinear.apply(x, self.adapters.down, down), self.adapters.ups, up, skip)


def _passes(adapters: Adapters, run: Pass, tokens: int) -> tuple[Pass, Pass]:
    """For A, whose input has so many of the segment's `tokens`, and for B."""
    down, up = run.matmuls.for_adapters()
    if (masks := adapters.masks) and run.training:
        batch, device = run.batch, run.batch.input_ids.device
        keys = run.once("token keys", lambda: token_keys(masks.seed, batch.origins, batch.lengths, device))
        keys = keys[batch.segment]
        down = _WithDropout(masks, keys if len(keys) == tokens else masks.tp.cut(keys), adapters.ups)
    return replace(run, matmuls=down), replace(run, matmuls=up)


class _WithDropout(Matmuls):
    """It keeps the input as it came, and makes each mask again when it is needed."""

    def __init__(self, masks: Masks, keys: Tensor, ups: Sequence[Up]) -> None:
        self._token_keys, self._rate = keys, masks.rate
        self._adapters = list(zip((up.ranks for up in ups), masks.input_keys, strict=True))

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Kept]:
        return torch.cat([matmul(self._drop(x, keys), weight[ranks].T) for ranks, keys in self._adapters], 1), Kept(x)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        terms = (self._drop(matmul(gradient[:, ranks], weight[ranks]), keys) for ranks, keys in self._adapters)
        total = next(terms)
        for term in terms:
            total += term
        return total

    def add_weight_gradient(self, total: Tensor, gradient: Tensor, x: Kept) -> None:
        for ranks, keys in self._adapters:
            add_matmul(total[ranks], gradient[:, ranks].T, self._drop(x.values, keys))

    def _drop(self, x: Tensor, input_keys: Tensor) -> Tensor:
        return dropout(x, self._token_keys, input_keys, self._rate)


class _AddUps(torch.autograd.Function):
    """Adds to a linear's output in place, which no backward pass has saved."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, middle: Tensor, ups: Sequence[Up], run: Pass, skip: bool) -> Tensor:
        ctx.ups, ctx.run, output = ups, run, output.detach()
        inputs = [middle[:, up.ranks] * up.scale for up in ups]
        ctx.save_for_backward(*inputs)
        for up, x in zip(ups, inputs, strict=True) if not skip else ():
            run.matmuls.add_product(output[:, up.outputs], x, up.weight.value)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        run, of_middle = ctx.run, []
        for up, x in zip(ctx.ups, ctx.saved_tensors, strict=True):
            prepared = run.matmuls.prepare(gradient[:, up.outputs])
            of_middle.append(run.matmuls.input_gradient(prepared, up.weight.value).mul_(up.scale))
            run.weight_gradient(up.weight, prepared, Kept(x))
        return gradient, torch.cat(of_middle, 1) if of_middle[1:] else of_middle[0], None, None, None
