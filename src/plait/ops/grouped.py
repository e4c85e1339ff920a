"""The arithmetic of experts, as plain PyTorch. On a GPU each function runs as a Triton kernel.

A *row* is one token on its way through one expert. Rows are sorted by expert, and those of expert e lie from
`offsets[e]` to `offsets[e + 1]`. The plain matmuls read the offsets on the host; the kernels do not. torch's own
`grouped_mm` would round weight gradients to 16 bits, and takes only aligned widths.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.device.kernel import with_triton
from plait.ops.matmuls import add_matmul


class Glu(NamedTuple):
    """`gate * sigmoid(slope * gate) * (up + offset)`, or with the tanh form of GELU in place of the first two."""

    is_gelu: bool = False
    slope: float = 1.0
    offset: float = 0.0
    limit: float | None = None  # Clamps the gate from above, and `up` on both sides.


SWIGLU, GEGLU = Glu(), Glu(is_gelu=True)


@with_triton("grouped")
def grouped_matmul(rows: Tensor, matrices: Tensor, offsets: Tensor, biases: Tensor | None) -> Tensor:
    """Each row times its expert's matrix, of [experts, inputs, outputs], plus its expert's bias."""
    wide = rows if rows.is_cuda else rows.float()  # Most CPUs multiply 16-bit floats many times more slowly.
    products = wide.new_empty(len(rows), matrices.shape[2])
    for expert, its in _slices(offsets):
        torch.mm(wide[its], matrices[expert].to(wide.dtype), out=products[its])
        if biases is not None:
            products[its] += biases[expert]
    return products.to(rows.dtype)


@with_triton("grouped")
def add_grouped_products(left: Tensor, right: Tensor, offsets: Tensor, totals: Tensor) -> None:
    """For each expert, add `left.T @ right` of its rows to its matrix of the fp32 `totals`."""
    for expert, its in _slices(offsets):
        add_matmul(totals[expert], left[its].T, right[its])


def _slices(offsets: Tensor) -> list[tuple[int, slice]]:
    return [(expert, slice(*ends)) for expert, ends in enumerate(pairwise(offsets.tolist())) if ends[0] < ends[1]]


@with_triton("expert_rows")
def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """For each token, the sum of the rows that its line of `places` names."""
    return F.embedding_bag(places, rows.float(), mode="sum").to(rows.dtype)


@with_triton("expert_rows")
def weighted_glu(gate_up: Tensor, weights: Tensor, glu: Glu) -> Tensor:
    """The activation of [rows, gate then up], times each row's fp32 weight."""
    gate, up = _operands(gate_up, glu)
    return _activate(gate, glu).mul_(up).mul_(weights[:, None]).to(gate_up.dtype)


@with_triton("expert_rows")
def weighted_glu_backward(gradient: Tensor, gate_up: Tensor, weights: Tensor, glu: Glu) -> tuple[Tensor, Tensor]:
    """The gradients of `gate_up` and of the weights."""
    (gate, up), through = _operands(gate_up, glu), gate_up.new_empty(gate_up.shape, dtype=torch.float32)
    of_gate, of_up = through.chunk(2, -1)
    activated, of_activated = _activate(gate, glu), gradient * up
    of_weights = torch.linalg.vecdot(of_activated, activated)
    torch.mul(gradient, activated, out=of_up)
    if glu.is_gelu:
        torch.ops.aten.gelu_backward(of_activated, gate, approximate="tanh", grad_input=of_gate)
    else:
        torch.ops.aten.silu_backward(of_activated, gate if glu.slope == 1 else gate * glu.slope, grad_input=of_gate)
    if glu.limit is not None:
        raw_gate, raw_up = gate_up.float().chunk(2, -1)
        of_gate.mul_(raw_gate <= glu.limit)
        of_up.mul_(raw_up.abs() <= glu.limit)
    return through.mul_(weights[:, None]).to(gate_up.dtype), of_weights


def _operands(gate_up: Tensor, glu: Glu) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.float().chunk(2, -1)
    if glu.limit is not None:
        gate, up = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit)
    return gate, up + glu.offset if glu.offset else up


def _activate(gate: Tensor, glu: Glu) -> Tensor:
    if glu.is_gelu:
        return F.gelu(gate, approximate="tanh")
    return F.silu(gate) if glu.slope == 1 else (gate * glu.slope).sigmoid_().mul_(gate)
