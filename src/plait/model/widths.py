"""The sizes at which one rank runs the decoder, which are those that its self-checks try."""

from typing import NamedTuple


class Widths(NamedTuple):
    seq_len: int
    tokens: int  # Of a full micro-batch. Attention and the rotary kernels see them all.
    segment: int  # Those that go through this rank's matmuls: `tokens` over sep.
    residual: int  # Those of its residual stream, and so of its norms: `segment` over tp.
    hidden: int
    projected: tuple[int, int]  # The query and KV heads of its matrices.
    attended: tuple[int, int]  # Those that it attends with, after the sep ranks' exchange.
    head_dim: int
    inner: int  # Its share of the MLP.
    vocabulary: int  # Its share of the vocabulary.
    logit_rows: int  # The most tokens whose logits exist at once.
    qk_norm: bool
    eps: float
