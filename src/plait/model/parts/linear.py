"""The pair of linear layers that attention and the MLP are built around, cut as in Megatron."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from plait.layout.specs import TensorSpec
from plait.model.parts.part import Cost, Cuts, Forward, Parameter, Scope, Sizes
from plait.ops.linear import AddBias, Pass


def column_parameters(name: str, inputs: int, outputs: Mapping[str, Cuts], bias: bool) -> Iterator[Parameter]:
    """Several of a checkpoint's linears, each cut along its outputs, and fused into one matmul."""
    matrices = (TensorSpec(f"{it}.weight", (cuts[-1][1], inputs), 0, cuts) for it, cuts in outputs.items())
    yield Parameter(f"{name}.weight", tuple(matrices))
    if bias:
        biases = (TensorSpec(f"{it}.bias", (cuts[-1][1],), 0, cuts) for it, cuts in outputs.items())
        yield Parameter(f"{name}.bias", tuple(biases), 0.0)


def row_parameters(name: str, inputs: Cuts, outputs: int, bias: bool) -> Iterator[Parameter]:
    """A linear that is cut along its inputs."""
    key, shape = f"{name}.weight", (outputs, inputs[-1][1])
    yield Parameter(key, (TensorSpec(key, shape, 1, inputs) if len(inputs) > 1 else TensorSpec(key, shape),))
    if bias:
        yield Parameter.vector(f"{name}.bias", outputs, 0.0)


def column_linear(scope: Scope, name: str, bias: bool) -> Forward:
    return _with_bias(scope.linear(f"{name}.weight").column, scope, name, bias)


def row_linear(scope: Scope, name: str, bias: bool, *, skippable: bool = False) -> Forward:
    """If `skippable`, nothing reads its output in recomputation."""
    linear = scope.linear(f"{name}.weight")
    return _with_bias(lambda x, run: linear.row(x, run, skip=skippable and run.recomputing), scope, name, bias)


def pair_cost(sizes: Sizes, produced: int, consumed: int) -> Cost:
    """Of a column linear whose output has `produced` bytes, and a row linear whose input has `consumed` bytes."""
    # fp8 saves each input in 8 bits, but not one that tp has to gather again.
    halved = (consumed + (sizes.residual if sizes.tp == 1 else 0)) // 2
    return Cost(
        saved=sizes.residual + consumed,
        deferred=2 * sizes.gathered + produced + consumed,  # Each matrix's input and its output's gradient.
        saved_less_in_fp8=halved,
        deferred_less_in_fp8=halved,
        tp_calls=2,
        tp_forward=2 * sizes.collective,
        tp_backward=3 * sizes.collective,  # It also gathers the column linear's input again.
    )


def _with_bias(linear: Forward, scope: Scope, name: str, bias: bool) -> Forward:
    if not bias:
        return linear
    blocks = scope.blocks(f"{name}.bias")
    if len(blocks) == 1:
        return lambda x, run: AddBias.apply(linear(x, run), blocks[0])

    def forward(x: Tensor, run: Pass) -> Tensor:
        outputs = linear(x, run).split([block.shape[0] for block in blocks], 1)
        return torch.cat([AddBias.apply(*pair) for pair in zip(outputs, blocks, strict=True)], 1)

    return forward
