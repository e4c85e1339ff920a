"""Causal attention within each document of a micro-batch. Tensors are [tokens, heads, dim] throughout."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from plait import compat
from plait.model.batch import MicroBatch
from plait.model.shapes import suits_flash

_FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def attend(query: Tensor, key: Tensor, value: Tensor, batch: MicroBatch, window: int | None) -> Tensor:
    """No kernel here is given a mask between documents: each sees only one, so none can leak or waste work."""
    longest, even, documents = batch.longest, batch.even, len(batch.boundaries) - 1
    if window is not None and window >= longest:
        window = None
    # cuDNN builds a plan for every new length, so it gets only the lengths that are likely to come again.
    if query.is_cuda and even and window is None and longest % 256 == 0:
        with sdpa_kernel(_FASTEST_FIRST[torch.are_deterministic_algorithms_enabled() :], set_priority=True):
            return _equal_documents(query, key, value, documents, window)
    if has_flash(query.device, query.dtype, query.shape[2]):
        return compat.causal_varlen_attention(query, key, value, batch.boundaries, longest, window)
    if even:
        return _equal_documents(query, key, value, documents, window)
    return torch.cat([_equal_documents(*qkv, 1, window) for qkv in _documents(batch, query, key, value)])


def attend_with_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    batch: MicroBatch,
    window: int | None,
    dropout: float,
    seed_of: Callable[[tuple[int, int], int], int],
) -> Tensor:
    """One call per document and head, seeded by `seed_of(origin, head)`, so that no layout changes the masks."""
    generator = torch.cuda.default_generators[query.device.index] if query.is_cuda else torch.default_generator
    group, attended = query.shape[1] // key.shape[1], []
    for origin, (queries, keys, values) in zip(batch.origins, _documents(batch, query, key, value), strict=True):
        heads, shared = [], list(zip(keys.split(1, 1), values.split(1, 1), strict=True))
        for head, one in enumerate(queries.split(1, 1)):
            generator.manual_seed(seed_of(origin, head))
            heads.append(_equal_documents(one, *shared[head // group], 1, window, dropout))
        attended.append(torch.cat(heads, 1))
    return torch.cat(attended)


def _documents(batch: MicroBatch, *qkv: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    queries, keys, values = (x.split(list(batch.lengths)) for x in qkv)
    return zip(queries, keys, values, strict=True)


def _equal_documents(
    query: Tensor, key: Tensor, value: Tensor, count: int, window: int | None, dropout: float = 0.0
) -> Tensor:
    dtype = query.dtype if query.is_cuda else torch.float32
    q, k, v = (x.to(dtype).unflatten(0, (count, -1)).transpose(1, 2) for x in (query, key, value))
    if q.is_cuda and not has_flash(q.device, q.dtype, q.shape[3]):  # The next best kernel lacks GQA.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    length, mask = q.shape[2], None
    if window is not None and window < length:
        mask = torch.ones(length, length, dtype=torch.bool, device=q.device).tril_().triu_(1 - window)
    attended = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1]
    )
    return attended.transpose(1, 2).flatten(0, 1).to(query.dtype)


def has_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or not suits_flash(head_dim):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)
