"""The self-check of flash-linear-attention's kernels, against the plain form in fp32."""

from collections.abc import Iterator
from functools import partial
from importlib import metadata
from itertools import accumulate

import torch
from torch import Tensor

from plait.device.comparison import Comparison, normal
from plait.device.self_check import Check
from plait.ops.delta import fla, plain
from plait.ops.delta.plain import DeltaWeights
from plait.ops.widths import DeltaShape, Widths

_COST = (
    "the gated delta rule runs as plain PyTorch, which is slower "
    "(its kernels come with `pip install 'fla-core>=0.6.2'`, and need Triton and gcc)"
)
# Documents of many chunks, of exactly one, and shorter than the convolution. The kernels do not depend on the lengths.
_LENGTHS = (709, 1, 64, 2, 131, 117)
# The kernels round each chunk's state and several products to 16 bits. A decay's gradient is a difference of those.
_LIMITS = {torch.bfloat16: 2**-4, torch.float16: 2**-6}


def delta_checks(widths: Widths, dtype: torch.dtype, device: torch.device) -> Iterator[Check]:
    for shape in widths.deltas:
        if fla.suits(device.type, dtype.itemsize, shape) and not torch.are_deterministic_algorithms_enabled():
            versions = [it.version for it in metadata.distributions(name="fla-core")]
            yield Check(fla.FLA, f"{shape} {dtype} {versions}", _COST, partial(_trial, shape, dtype, device))


def _trial(shape: DeltaShape, dtype: torch.dtype, device: torch.device) -> Iterator[Comparison]:
    # A head's output may be nearly zero, as at a document's start. With a tiny eps, its norm would magnify rounding.
    shape = shape._replace(eps=0.02 / shape.key_dim)
    tokens, draw = sum(_LENGTHS), partial(normal, dtype=torch.float32, device=device)
    projected = normal(0, (tokens, sum(shape.columns)), dtype, device).requires_grad_()
    wide = projected.detach().float().requires_grad_()
    # From heads that remember hundreds of tokens, in which a state that leaks would show, to those that remember few.
    a_log = torch.linspace(-5, 0, shape.values, device=device)
    convolution, norm = draw(1, (shape.channels, shape.taps)) / 2, draw(2, (shape.value_dim,))
    weights = DeltaWeights(convolution.requires_grad_(), a_log, torch.zeros_like(a_log), norm.requires_grad_())
    gradient = normal(3, (tokens, shape.values * shape.value_dim), dtype, device)

    def results(output: Tensor, x: Tensor) -> list[Tensor]:
        of_input, *of_weights = torch.autograd.grad(output, (x, convolution, norm), gradient.to(output.dtype))
        return [output.detach(), *of_input.split(shape.columns, 1), *of_weights]

    boundaries = torch.tensor([0, *accumulate(_LENGTHS)], dtype=torch.int32, device=device)
    got = results(fla.gated_delta(projected, weights, shape, boundaries, _LENGTHS), projected)
    positions = torch.cat([torch.arange(length, device=device) for length in _LENGTHS])
    expected = results(plain.gated_delta(wide, weights, shape, positions), wide)
    yield from (Comparison(*pair, _LIMITS[dtype]) for pair in zip(got, expected, strict=True))
