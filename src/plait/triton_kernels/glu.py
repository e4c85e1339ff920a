"""SwiGLU and GeGLU. Each row of their input holds the gate's half, then the other."""

import math
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024
# The tanh form of GELU is x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
_CUBIC = tl.constexpr(math.sqrt(8 / math.pi) * 0.044715)


def _forward(gate_up: Tensor, is_gelu: bool) -> Tensor:
    inner = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    _glu[(triton.cdiv(inner.numel(), _BLOCK),)](gate_up.contiguous(), inner, *inner.shape, _BLOCK, is_gelu)
    return inner


def _backward(gradient: Tensor, gate_up: Tensor, is_gelu: bool) -> Tensor:
    through, grid = gate_up.new_empty(gate_up.shape), (triton.cdiv(gradient.numel(), _BLOCK),)
    _glu_backward[grid](gradient.contiguous(), gate_up.contiguous(), through, *gradient.shape, _BLOCK, is_gelu)
    return through


swiglu, swiglu_backward = partial(_forward, is_gelu=False), partial(_backward, is_gelu=False)
geglu, geglu_backward = partial(_forward, is_gelu=True), partial(_backward, is_gelu=True)


@triton.jit
def _block(rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's places in the output and among the gates, and which of them exist."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = at // WIDTH
    return at, at + row * WIDTH, row < rows


@triton.jit
def gate_sigmoid(gate: tl.tensor, IS_GELU: tl.constexpr) -> tl.tensor:
    """The activation is the gate times this."""
    return tl.sigmoid(gate * (_LINEAR + _CUBIC * gate * gate) if IS_GELU else gate)


@triton.jit
def gate_slope(gate: tl.tensor, sigmoid: tl.tensor, IS_GELU: tl.constexpr) -> tl.tensor:
    """The activation's derivative is the sigmoid times one plus this."""
    slope = gate - gate * sigmoid
    return slope * (_LINEAR + 3 * _CUBIC * gate * gate) if IS_GELU else slope


@triton.jit(do_not_specialize=["rows"])
def _glu(
    gate_up: tl.tensor,
    inner: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_GELU: tl.constexpr,
) -> None:
    at, at_gate, inside = _block(rows, WIDTH, BLOCK)
    gate = tl.load(gate_up + at_gate, inside).to(tl.float32)
    up = tl.load(gate_up + at_gate + WIDTH, inside).to(tl.float32)
    tl.store(inner + at, gate * gate_sigmoid(gate, IS_GELU) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _glu_backward(
    gradient: tl.tensor,
    gate_up: tl.tensor,
    through: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    IS_GELU: tl.constexpr,
) -> None:
    at, at_gate, inside = _block(rows, WIDTH, BLOCK)
    gate = tl.load(gate_up + at_gate, inside).to(tl.float32)
    up = tl.load(gate_up + at_gate + WIDTH, inside).to(tl.float32)
    sigmoid = gate_sigmoid(gate, IS_GELU)
    shared = sigmoid * tl.load(gradient + at, inside).to(tl.float32)
    tl.store(through + at_gate, (up + up * gate_slope(gate, sigmoid, IS_GELU)) * shared, inside)
    tl.store(through + at_gate + WIDTH, gate * shared, inside)
