"""Where the supported versions of torch (2.11 to 2.14) differ."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def is_compiling() -> bool:
    """Also while the compiler itself looks at its inputs, which 2.11 does not count."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


def causal_varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Tensor, longest: int, window: int | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # Slow to import, and of use on a GPU only.

    # With a causal window it stays on the flash kernel. For other calls 2.14 may take cuDNN, which plans each shape.
    options: dict[str, Any] = {"window_size": (-1 if window is None else window - 1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # Without it, 2.11 takes fewer KV heads as they are.
        options["enable_gqa"] = True
    attended = varlen_attn(query, key, value, boundaries, boundaries, longest, longest, **options)
    assert isinstance(attended, Tensor)
    return attended
