"""Gemma's per-layer embeddings: the embedding makes a narrow input for every layer, which that layer gates and adds.

The tp ranks hold the narrow matrices whole and run them on their own tokens, so those need no collective.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plait.layout.specs import TensorSpec
from plait.model.parts.linear import column_linear
from plait.model.parts.norm import Norm
from plait.model.parts.part import Cost, Forward, Parameter, Part, Scope, Shapes, Sizes
from plait.model.parts.vocabulary import Embedding
from plait.ops.kernels import geglu
from plait.ops.linear import Pass
from plait.ops.matmuls import Matmuls
from plait.ops.pointwise import differentiable
from plait.ops.widths import LinearShape, NormShape, Widths
from plait.parallel.group import Group

_PROJECTION, _GATE, _OUTPUT = "model.per_layer_model_projection", "per_layer_input_gate", "per_layer_projection"
_SHRUNK_WIDTH = 8


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding(Embedding):
    """A layer's input is its slice of a second table's row, plus its slice of a projection of the usual embedding."""

    layers: int
    width: int  # Of one layer's input.
    rows: int  # Of the second table.
    eps: float

    @property
    def tables(self) -> list[Embedding]:
        name = "model.embed_tokens_per_layer.weight"
        return [self, Embedding(self.rows, self.layers * self.width, self.pad_token_id, self.width**0.5, name)]

    def parameters(self, tp: int) -> Iterator[Parameter]:
        yield from super().parameters(tp)
        yield _matrix(_PROJECTION, self.layers * self.width, self.hidden)
        yield from self._norm.parameters(tp)
        yield from self.tables[1].parameters(tp)

    def build(self, scope: Scope) -> Forward:
        embed, look_up = super().build(scope), self.tables[1].build(scope)
        project, norm = _on_own_tokens(scope, _PROJECTION), self._norm.build_with_add(scope)

        def forward(ids: Tensor, run: Pass) -> Tensor:
            hidden = embed(ids, run)
            projected = project(hidden, replace(run, matmuls=Matmuls()))  # Like the head, it is never in fp8.
            normed = norm(projected.view(-1, self.width), None)[1].view_as(projected)
            inputs = (normed + look_up(ids, run)) * 2**-0.5
            run.carried.update((_input_of(layer), x) for layer, x in enumerate(inputs.split(self.width, 1)))
            return hidden

        return forward

    def writes(self, sizes: Sizes) -> Shapes:
        return dict.fromkeys(map(_input_of, range(self.layers)), (sizes.segment // sizes.tp, self.width))

    def flops(self, seq_len: int) -> float:
        return 2 * self.hidden * self.layers * self.width

    def cost(self, sizes: Sizes) -> Cost:
        inputs = sizes._replace(hidden=self.layers * self.width)
        return super().cost(sizes).plus(self._norm.cost(inputs), self.tables[1].cost(inputs))

    def widths(self, sizes: Sizes) -> Widths:
        rows = sizes.segment // sizes.tp * self.layers
        return Widths(norms=(NormShape(rows, self.width, self._norm.eps, 0),))

    def shrunk(self, tp: int) -> dict[str, int]:
        keys = super().shrunk(tp)
        return keys | {"vocab_size_per_layer_input": keys["vocab_size"]}

    @property
    def _norm(self) -> Norm:
        # Gemma divides its input by sqrt(hidden) first, which to an RMS norm is the same as this larger epsilon.
        return Norm("model.per_layer_projection_norm", self.width, self.eps * self.hidden)


@dataclass(frozen=True)
class PerLayerInput(Part):
    """A GeGLU MLP whose up projection is the layer's input from `PerLayerEmbedding`."""

    hidden: int
    width: int

    def parameters(self, tp: int) -> Iterator[Parameter]:
        yield _matrix(_GATE, self.width, self.hidden)
        yield _matrix(_OUTPUT, self.hidden, self.width)

    def build(self, scope: Scope) -> Forward:
        gate, output = _on_own_tokens(scope, _GATE), _on_own_tokens(scope, _OUTPUT)
        activation, name = differentiable(geglu), _input_of(scope.layer)
        return lambda x, run: output(activation(torch.cat((gate(x, run), run.carried[name]), 1)), run)

    def reads(self, layer: int) -> tuple[str, ...]:
        return (_input_of(layer),)

    def flops(self, seq_len: int) -> float:
        return 4 * self.hidden * self.width

    def cost(self, sizes: Sizes) -> Cost:
        narrow = sizes._replace(hidden=self.width).residual
        inputs = sizes.residual + narrow  # Of the two matmuls. Their outputs are as large.
        return Cost(
            saved=inputs + 2 * narrow,
            deferred=2 * inputs,
            saved_less_in_fp8=inputs // 2,
            deferred_less_in_fp8=inputs // 2,
        )

    def widths(self, sizes: Sizes) -> Widths:
        tokens = sizes.segment // sizes.tp
        linears = LinearShape(tokens, self.width, self.hidden), LinearShape(tokens, self.hidden, self.width)
        return Widths(linears=linears, glus=((geglu, tokens, self.width),))

    def shrunk(self, tp: int) -> dict[str, int]:
        return {"hidden_size_per_layer_input": min(self.width, _SHRUNK_WIDTH)}


def _input_of(layer: int | None) -> str:
    return f"per_layer_input.{layer}"


def _matrix(name: str, outputs: int, inputs: int) -> Parameter:
    return Parameter(f"{name}.weight", (TensorSpec(f"{name}.weight", (outputs, inputs)),))


def _on_own_tokens(scope: Scope, name: str) -> Forward:
    linear, alone = column_linear(scope, name, bias=False), Group()
    return lambda x, run: linear(x, replace(run, tp=alone))
