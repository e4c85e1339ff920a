"""One decoder for the Llama, Mistral, Qwen2 and Qwen3 families, on every axis."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
import xxhash
from torch import Tensor

from plait.layout.heads import Heads
from plait.model.attention import attend, attend_with_dropout
from plait.model.batch import MicroBatch
from plait.model.families import Architecture
from plait.model.layers import (
    AddBias,
    ColumnLinear,
    Pass,
    Recomputed,
    RmsNorm,
    RowLinear,
    SplitAndRotate,
    SwiGlu,
    UnreadRowLinear,
)
from plait.model.rotary import rotary_table
from plait.model.shapes import EMBEDDING, FINAL_NORM, HEAD
from plait.model.vocabulary import Embedding, Head
from plait.optim.overlap import Weight
from plait.parallel.lane import Lane
from plait.parallel.mesh import Mesh
from plait.parallel.segments import HeadExchange


class Decoder:
    """The chunks of the model that one rank runs."""

    def __init__(
        self,
        model: Architecture,
        chunk_layers: Sequence[range],
        weights: Mapping[str, Weight],
        mesh: Mesh,
        *,
        seq_len: int,
        seed: int,
        recompute: bool,
    ) -> None:
        self.model, self.chunk_layers, self.weights, self.mesh = model, chunk_layers, weights, mesh
        self.seed, self.recompute = seed, recompute
        tp, sep, device = mesh.tp, mesh.sep, mesh.device
        divide = partial(Heads.of, model.num_attention_heads, model.num_key_value_heads)
        shares = divide(tp.size * sep.size)[tp.index * sep.size :][: sep.size]
        self.heads = shares[sep.index]
        self._exchange = HeadExchange(sep, divide(tp.size)[tp.index], shares, device)
        self._kv_of_query = None if self.heads.regular else torch.tensor(self.heads.kv_of_query, device=device)
        self._rotary = rotary_table(model.rope, model.head_dim, max(seq_len, tp.size * sep.size)).to(device)
        self._lane = Lane(device)

    def forward(
        self, chunk: int, hidden: Tensor | None, batch: MicroBatch, deferred: list[Callable[[], None]] | None = None
    ) -> Tensor:
        """[this rank's tokens, hidden] in and out. The first chunk takes no input; the last ends before the head."""
        model, this = self.model, Pass(self.mesh.tp, self._lane, deferred, training=torch.is_grad_enabled())
        if hidden is None:
            embedding = Embedding(self.weights[EMBEDDING], this.tp, model.vocab_size, model.pad_token_id)
            hidden = embedding(batch.input_ids[batch.segment])
        rotary = self._rotary[batch.positions]
        for layer in self.chunk_layers[chunk]:
            block = partial(self._block, layer, rotary, batch)
            hidden = Recomputed.apply(hidden, block, this) if self.recompute else block(hidden, this)
        return self._norm(FINAL_NORM, hidden) if chunk == len(self.chunk_layers) - 1 else hidden

    def loss(self, hidden: Tensor, batch: MicroBatch, scale: float | None) -> tuple[Tensor, Tensor | None]:
        weight = self.weights[EMBEDDING if self.model.tie_word_embeddings else HEAD]
        return Head(weight, self.mesh.tp, self.model.vocab_size)(hidden, batch, scale)

    def _block(self, layer: int, rotary: Tensor, batch: MicroBatch, hidden: Tensor, this: Pass) -> Tensor:
        at = f"model.layers.{layer}."
        qkv = self._linear(ColumnLinear, at + "qkv", self._norm(at + "input_layernorm.weight", hidden), this)
        attended = self._attention(layer, qkv.unflatten(1, (-1, self.model.head_dim)), rotary, batch, this)
        hidden = hidden + self._linear(RowLinear, at + "self_attn.o_proj", attended.flatten(1), this)
        normed = self._norm(at + "post_attention_layernorm.weight", hidden)
        inner = SwiGlu.apply(self._linear(ColumnLinear, at + "gate_up", normed, this))
        return hidden + self._linear(
            UnreadRowLinear if this.replaying else RowLinear, at + "mlp.down_proj", inner, this
        )

    def _attention(self, layer: int, qkv: Tensor, rotary: Tensor, batch: MicroBatch, this: Pass) -> Tensor:
        model, queries, keys = self.model, len(self.heads.query), len(self.heads.kv)
        qkv = self._exchange.to_heads(qkv)
        if model.qk_norm:
            at = f"model.layers.{layer}.self_attn."
            query, key, value = qkv.split([queries, keys, keys], 1)
            qkv = torch.cat((self._norm(at + "q_norm.weight", query), self._norm(at + "k_norm.weight", key), value), 1)
        query, key, value = SplitAndRotate.apply(qkv, rotary, queries, keys)
        if self._kv_of_query is not None:
            key, value = key.index_select(1, self._kv_of_query), value.index_select(1, self._kv_of_query)
        if model.attention_dropout and this.training:
            seed_of = partial(self._dropout_seed, layer)
            attended = attend_with_dropout(
                query, key, value, batch, model.windows[layer], model.attention_dropout, seed_of
            )
        else:
            attended = attend(query, key, value, batch, model.windows[layer])
        return self._exchange.to_tokens(attended)

    def _linear(self, kind: type[torch.autograd.Function], name: str, x: Tensor, this: Pass) -> Tensor:
        y = kind.apply(x, self.weights[name + ".weight"], this)
        bias = self.weights.get(name + ".bias")
        return y if bias is None else AddBias.apply(y, bias)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return RmsNorm.apply(x, self.weights[name], self.model.rms_norm_eps)

    def _dropout_seed(self, layer: int, origin: tuple[int, int], head: int) -> int:
        return xxhash.xxh3_64_intdigest(repr((self.seed, origin, layer, self.heads.query[head])).encode())
