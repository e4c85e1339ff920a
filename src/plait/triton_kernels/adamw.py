"""Clipping, AdamW, the rounding of the new weights and the clearing of the gradient, in one pass over memory."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

_BLOCK = 1024


def fused_adamw(
    divisor: Tensor,
    skip: Tensor,
    stretches: Sequence[Sequence[Tensor]],
    settings: tuple[float, tuple[float, float], float, float],
) -> None:
    lr, betas, eps, weight_decay = settings
    # Worked out here in fp64. In fp32, 1 - 0.999 has only four good digits.
    logs = (math.log(beta) if beta else -math.inf for beta in betas)
    numbers = [float(number) for number in (lr, lr * weight_decay, eps, 1 - betas[0], 1 - betas[1], *logs)]
    for tensors in stretches:
        count = len(tensors[0])
        _adamw[(triton.cdiv(count, _BLOCK),)](*tensors, divisor, skip, count, *numbers, _BLOCK)


@triton.jit(do_not_specialize_on_alignment=["updates"])
def _adamw(
    master: tl.tensor,
    gradient: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    weight: tl.tensor,
    updates: tl.tensor,
    divisor: tl.tensor,
    skip: tl.tensor,
    count: tl.tensor,
    lr: tl.tensor,
    decay: tl.tensor,
    eps: tl.tensor,
    one_minus_beta1: tl.tensor,
    one_minus_beta2: tl.tensor,
    log_beta1: tl.tensor,
    log_beta2: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    value, clipped = tl.load(master + at, inside), tl.load(gradient + at, inside)
    mean, square = tl.load(exp_avg + at, inside), tl.load(exp_avg_sq + at, inside)
    if tl.load(skip) == 0:
        clipped /= tl.load(divisor)
        mean += one_minus_beta1 * (clipped - mean)
        square += one_minus_beta2 * (clipped * clipped - square)
        step = tl.load(updates)
        correction1, correction2 = -libdevice.expm1(step * log_beta1), -libdevice.expm1(step * log_beta2)
        value -= decay * value + lr / correction1 * mean / (tl.sqrt_rn(square / correction2) + eps)
        tl.store(master + at, value, inside)
        tl.store(exp_avg + at, mean, inside)
        tl.store(exp_avg_sq + at, square, inside)
    tl.debug_barrier()  # The gradient may be cleared by another thread than the one that reads it.
    tl.store(weight + at, value, inside)
    tl.store(gradient + at, 0, inside)
