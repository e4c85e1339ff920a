"""The gated delta rule by the Triton kernels of flash-linear-attention, an optional package."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait.device import fast_paths
from plait.device.transfers import upload
from plait.ops.delta.plain import DeltaWeights
from plait.ops.widths import DeltaShape

FLA = "flash_linear_attention"
CHUNK = 64  # The package's own.
_LARGEST_KEY_DIM = 256


class Kernels(NamedTuple):
    causal_conv1d: Callable[..., Any]
    chunk_gated_delta_rule: Callable[..., Any]
    rms_norm_gated: Callable[..., Any]


def import_kernels() -> Kernels:
    """The self-check is the first to call this, and turns the path off if the package is missing."""
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return Kernels(causal_conv1d, chunk_gated_delta_rule, rms_norm_gated)


def suits(device: str, itemsize: int, shape: DeltaShape) -> bool:
    """In fp32 the kernels would round their operands to TF32. Their backward pass needs even head sizes."""
    has_sizes = shape.key_dim <= _LARGEST_KEY_DIM and shape.key_dim % 2 == shape.value_dim % 2 == 0
    return device == "cuda" and itemsize == 2 and has_sizes


def is_taken(device: torch.device, dtype: torch.dtype, shape: DeltaShape) -> bool:
    """The package picks its kernels' tiles by timing them, so two runs may add in different orders."""
    is_allowed = fast_paths.is_on(FLA) and not torch.are_deterministic_algorithms_enabled()
    return is_allowed and suits(device.type, dtype.itemsize, shape)


def gated_delta(
    projected: Tensor, weights: DeltaWeights, shape: DeltaShape, boundaries: Tensor, lengths: Sequence[int]
) -> Tensor:
    """As the plain form. `boundaries` are where the documents of those `lengths` start, and the last one ends."""
    kernels = import_kernels()
    documents = {"cu_seqlens": boundaries, "chunk_indices": upload(_chunks(lengths), projected.device)}
    *qkv, gate, b, a = projected[None].split(shape.columns, 2)
    # Three calls, since the rule wants each of the results contiguous.
    query, key, value = (
        kernels.causal_conv1d(x, weight, activation="silu", **documents)[0].unflatten(2, (heads, -1))
        for x, weight, heads in zip(
            qkv, weights.convolution.split(shape.columns[:3]), (shape.keys, shape.keys, shape.values), strict=True
        )
    )
    output, _ = kernels.chunk_gated_delta_rule(
        query, key, value, weights.log_decay(a), b.sigmoid(), use_qk_l2norm_in_kernel=True, **documents
    )
    normed = kernels.rms_norm_gated(output, gate.view(output.shape), weights.norm, None, eps=shape.eps)
    return normed.view(len(projected), -1)


def memory(shape: DeltaShape, tokens: int, itemsize: int) -> tuple[int, int]:
    """As the plain form's, and counted from the package's source."""
    outputs = shape.values * shape.value_dim
    # The input and its convolution; each chunk's inverse; the rule's output, and a contiguous copy of its gate.
    saved = sum(shape.columns) + shape.channels + shape.values * CHUNK + 2 * outputs
    # Each chunk's state and its gradient, and what is made again or made for each value head.
    of_head = 2 * shape.key_dim * shape.value_dim // CHUNK + 4 * shape.key_dim + 4 * shape.value_dim
    return tokens * saved * itemsize, tokens * shape.values * of_head * itemsize


def _chunks(lengths: Sequence[int]) -> Tensor:
    """Each chunk's document, and its number within it. To work these out itself, the package would wait for the GPU."""
    counts = -(-np.array(lengths) // CHUNK)
    documents = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(documents)) - (counts.cumsum() - counts)[documents]
    return torch.from_numpy(np.stack((documents, numbers), 1).astype(np.int32))
