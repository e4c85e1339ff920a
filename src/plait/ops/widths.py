"""The sizes at which one rank runs the decoder, which are those that its self-checks try."""

from typing import NamedTuple

import torch

from plait.layout.alignment import token_multiple
from plait.layout.degrees import Layout, aligned_split
from plait.layout.heads import Heads
from plait.model.families import Architecture
from plait.ops.vocabulary import logit_rows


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

    @classmethod
    def of(
        cls, model: Architecture, layout: Layout, rank: int, size: tuple[int, int], device: torch.device, fp8: bool
    ) -> "Widths":
        """`size` is the length of a sequence, and the most of them in a micro-batch."""
        (seq_len, sequences), tp, sep = size, layout.index(rank, "tp"), layout.index(rank, "sep")
        tokens = seq_len * sequences + -(seq_len * sequences) % token_multiple(layout, device.type, fp8)
        heads = model.num_attention_heads, model.num_key_value_heads
        held, share = Heads.of(*heads, layout.tp)[tp], Heads.of(*heads, layout.tp * layout.sep)[tp * layout.sep + sep]
        return cls(
            seq_len=seq_len,
            tokens=tokens,
            segment=tokens // layout.sep,
            residual=tokens // layout.sep // layout.tp,
            hidden=model.hidden_size,
            projected=(len(held.query), len(held.kv)),
            attended=(len(share.query), len(share.kv)),
            head_dim=model.head_dim,
            inner=len(aligned_split(model.intermediate_size, layout.tp)[tp]),
            vocabulary=len(aligned_split(model.vocab_size, layout.tp)[tp]),
            logit_rows=min(tokens // layout.sep, logit_rows(model.vocab_size, layout.tp, device)),
            qk_norm=model.qk_norm,
            eps=model.rms_norm_eps,
        )
