"""Dropout whose mask is a hash of a key for each token and a key for each feature.

So any rank can make any part of a mask, at any time: no layout changes it, and it is never saved.
"""

from collections.abc import Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from plait.device.kernel import with_triton
from plait.device.transfers import upload


@with_triton("dropout")
def dropout(x: Tensor, token_keys: Tensor, feature_keys: Tensor, rate: float) -> Tensor:
    """Of [tokens, features]. It is linear in `x`, and so its own backward pass. The int32 products wrap around."""
    bits = (token_keys[:, None] ^ feature_keys).mul_(0x21F0AAAD)
    bits.bitwise_xor_(bits >> 15).mul_(0x735A2D97)
    return torch.where(bits >= int(rate * 2**32) - 2**31, x, 0).mul_(1 / (1 - rate))


def token_keys(seed: int, origins: Sequence[tuple[int, int]], lengths: Sequence[int], device: torch.device) -> Tensor:
    """For documents end to end. A key depends only on the document's origin, and on the token's place in it."""
    keys = [_keys((seed, origin), length) for origin, length in zip(origins, lengths, strict=True)]
    return upload(torch.from_numpy(np.concatenate(keys)), device)


def feature_keys(seed: int, name: str, features: range, device: torch.device) -> Tensor:
    """For those inputs of the matrix of that name."""
    return upload(torch.from_numpy(_keys((seed, name), features.stop)[features.start :]), device)


def _keys(origin: object, count: int) -> np.ndarray:
    return np.random.PCG64(xxhash.xxh3_64_intdigest(repr(origin).encode())).random_raw(count).astype(np.int32)
