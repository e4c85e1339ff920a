"""The gated delta rule in plain PyTorch, in fp32.

Each head has a state S of [key_dim, value_dim], which is zero at the start of a document. For each token in turn:

    S = decay * S;  S = S + beta * outer(key, value - key @ S);  output = query @ S

The tokens of a chunk are done together, by matmuls and one triangular solve, so only the chunks take turns.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from plait.ops.linear import Gradients
from plait.ops.widths import DeltaShape

CHUNK = 64
BLOCK = 16 * CHUNK  # The backward pass recomputes so many tokens at a time, which bounds its memory.
_L2_EPS = 1e-6
# A smaller decay counts as zero. It is far below fp32's rounding, and its products would be slow, subnormal numbers.
_LEAST_LOG_DECAY = -40.0


class DeltaWeights(NamedTuple):
    """In fp32, and only of the heads that this rank runs."""

    convolution: Tensor  # [channels, taps]. The last tap is for the token itself.
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]
    norm: Tensor  # [value_dim]

    def log_decay(self, a: Tensor) -> Tensor:
        return -self.a_log.exp() * F.softplus(a.float() + self.dt_bias)


def gated_delta(projected: Tensor, weights: DeltaWeights, shape: DeltaShape, positions: Tensor) -> Tensor:
    """From [tokens, `shape.columns`] to [tokens, value heads x value_dim]. `positions` start at 0 in each document."""
    recent = weights.norm.new_zeros(shape.taps - 1, shape.channels)
    state = weights.norm.new_zeros(shape.values, shape.key_dim, shape.value_dim)
    outputs = []
    for block in zip(projected.split(BLOCK), positions.split(BLOCK), strict=True):
        output, recent, state = _Recomputed.apply(partial(_block, shape), *block, recent, state, *weights)
        outputs.append(output)
    return torch.cat(outputs)


def memory(shape: DeltaShape, tokens: int, itemsize: int) -> tuple[int, int]:
    """The bytes that are saved for the backward pass, and the most that the backward pass holds besides."""
    state, inputs = shape.key_dim * shape.value_dim, tokens * sum(shape.columns) * itemsize
    carried = shape.values * state + (shape.taps - 1) * shape.channels
    saved = inputs + 4 * (shape.taps * shape.channels + -(-tokens // BLOCK) * carried)
    # For each token of a block, the fp32 numbers that autograd keeps, and the gradients in flight.
    of_head = 9 * shape.key_dim + 11 * shape.value_dim + 9 * CHUNK + 3 * state // CHUNK
    block = 4 * min(tokens + -tokens % CHUNK, BLOCK) * (3 * shape.channels + shape.values * of_head)
    return saved, inputs + block


def _block(
    shape: DeltaShape, projected: Tensor, positions: Tensor, recent: Tensor, state: Tensor, *learned: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the output, and what the next block goes on from: the convolution's last inputs, and the state."""
    weights, columns = DeltaWeights(*learned), shape.columns
    qkv, gate, b, a = projected.split([shape.channels, *columns[3:]], 1)
    window = torch.cat((recent, qkv.float()))
    query, key, value = F.silu(_convolve(window, weights.convolution, positions)).split(columns[:3], 1)
    query, key = (_unit_heads(x, shape) for x in (query, key))
    # A document's first token decays the state to exactly zero, so nothing else needs to know of documents.
    log_decay = weights.log_decay(a).masked_fill(positions[:, None] == 0, 2 * _LEAST_LOG_DECAY)
    by_token = query * shape.key_dim**-0.5, key, value.unflatten(1, (shape.values, -1))
    chunked = map(_in_chunks, (*by_token, log_decay[..., None], b.float().sigmoid()[..., None]))
    output, state = _delta_rule(state, *chunked)
    output = output.transpose(1, 2).flatten(0, 1)[: len(projected)]
    normed = output * (output.square().mean(-1, keepdim=True) + shape.eps).rsqrt() * weights.norm
    return (normed.flatten(1) * F.silu(gate.float())).to(projected.dtype), window[len(projected) :].clone(), state


def _convolve(window: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Causal, each channel alone, and within each document. `window` starts `taps - 1` tokens early."""
    *earlier, own = weight.T.contiguous()
    total = window[len(earlier) :] * own
    for start, tap in enumerate(earlier):
        is_inside = positions[:, None] >= len(earlier) - start
        total = torch.addcmul(total, window[start : start + len(positions)] * tap, is_inside.float())
    return total


def _unit_heads(x: Tensor, shape: DeltaShape) -> Tensor:
    """Queries or keys of length 1, with a copy for each value head that they serve."""
    x = x.unflatten(1, (shape.keys, -1))
    return (x * (x.square().sum(-1, keepdim=True) + _L2_EPS).rsqrt()).repeat_interleave(shape.values // shape.keys, 1)


def _in_chunks(x: Tensor) -> Tensor:
    """From [tokens, heads, width] to [chunks, heads, CHUNK, width]. Padding leaves the state as it is."""
    if padding := -len(x) % CHUNK:
        x = F.pad(x, (0, 0, 0, 0, 0, padding))
    return x.unflatten(0, (-1, CHUNK)).transpose(1, 2).contiguous()


def _delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs and the last state. All but the state are [chunks, heads, CHUNK, width]."""
    causal = state.new_ones(CHUNK, CHUNK).tril()
    # between[i, j] is the decay from token j to token i. It sums just those tokens' logs: a difference of two running
    # sums would lose a small decay that follows large ones.
    between = _decay(causal @ (log_decay * causal.tril(-1))) * causal
    from_start, to_end = _decay(causal @ log_decay), between[..., -1:, :]
    # A token adds outer(key, update) to the state, where update = fresh - reading @ the state at the chunk's start.
    # Each update also corrects for the earlier ones of its chunk, which makes a triangular system.
    system, known = key @ key.mT * between * beta, torch.cat((value, key * from_start), -1) * beta
    solved = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    by_chunk = *solved.split([value.shape[-1], key.shape[-1]], -1), key.mT * to_end, from_start[..., -1:, :]
    states, updates = [], []
    for fresh, reading, writing, decay in zip(*by_chunk, strict=True):
        states.append(state)
        updates.append(torch.baddbmm(fresh, reading, state, alpha=-1))
        state = torch.baddbmm(state * decay, writing, updates[-1])
    return (query * from_start) @ torch.stack(states) + (query @ key.mT * between) @ torch.stack(updates), state


def _decay(logs: Tensor) -> Tensor:
    return logs.clamp_min(_LEAST_LOG_DECAY).exp().masked_fill(logs < _LEAST_LOG_DECAY, 0)


class _Recomputed(torch.autograd.Function):
    """Saves only the inputs of a function of tensors, and calls it again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in ctx.saved_tensors]
        with torch.enable_grad():
            torch.autograd.backward(ctx.function(*inputs), gradients)
        return None, *(x.grad for x in inputs)
