"""SwiGLU. Each row of its input holds the gate's half, then the other."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def swiglu(gate_up: Tensor) -> Tensor:
    inner = gate_up.new_empty((len(gate_up), gate_up.shape[1] // 2))
    _swiglu[(triton.cdiv(inner.numel(), _BLOCK),)](gate_up.contiguous(), inner, len(inner), inner.shape[1], _BLOCK)
    return inner


def swiglu_backward(gradient: Tensor, gate_up: Tensor) -> Tensor:
    through, (rows, width) = gate_up.new_empty(gate_up.shape), gradient.shape
    _swiglu_backward[(triton.cdiv(rows * width, _BLOCK),)](
        gradient.contiguous(), gate_up.contiguous(), through, rows, width, _BLOCK
    )
    return through


@triton.jit
def _block(rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's places in the output and among the gates, and which of them exist."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = at // WIDTH
    return at, at + row * WIDTH, row < rows


@triton.jit(do_not_specialize=["rows"])
def _swiglu(gate_up: tl.tensor, inner: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at, at_gate, inside = _block(rows, WIDTH, BLOCK)
    gate = tl.load(gate_up + at_gate, inside).to(tl.float32)
    up = tl.load(gate_up + at_gate + WIDTH, inside).to(tl.float32)
    tl.store(inner + at, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _swiglu_backward(
    gradient: tl.tensor,
    gate_up: tl.tensor,
    through: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at, at_gate, inside = _block(rows, WIDTH, BLOCK)
    gate = tl.load(gate_up + at_gate, inside).to(tl.float32)
    up = tl.load(gate_up + at_gate + WIDTH, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    shared = sigmoid * tl.load(gradient + at, inside).to(tl.float32)
    tl.store(through + at_gate, (up + up * (gate - gate * sigmoid)) * shared, inside)
    tl.store(through + at_gate + WIDTH, gate * shared, inside)
