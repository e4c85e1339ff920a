"""One decoder for the Llama, Mistral, Qwen2 and Qwen3 families, on every axis."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
import xxhash
from torch import Tensor

from plait.data.batch import MicroBatch
from plait.layout.alignment import token_multiple
from plait.layout.heads import Heads
from plait.model.families import Architecture
from plait.model.rotary import rotary_table
from plait.model.shapes import EMBEDDING, FINAL_NORM, HEAD
from plait.ops.attention import attend, attend_with_dropout
from plait.ops.fp8 import Fp8Gradients, Fp8Matmuls
from plait.ops.layers import (
    AddAndNorm,
    AddBias,
    ColumnLinear,
    Pass,
    Recomputed,
    RowLinear,
    SplitAndRotate,
    SwiGlu,
    UnreadRowLinear,
)
from plait.ops.matmuls import Matmuls
from plait.ops.vocabulary import Embedding, Head, Scale
from plait.parallel.comm_stream import CommStream
from plait.parallel.mesh import Mesh
from plait.parallel.ulysses import HeadExchange
from plait.state.reducer import Weight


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
        fp8: bool = False,
    ) -> None:
        self.model, self.chunk_layers, self.weights, self.mesh = model, chunk_layers, weights, mesh
        self.hidden_size = model.hidden_size
        self.seq_len, self.seed, self.recompute, self._fp8 = seq_len, seed, recompute, fp8
        self._matmuls: Sequence[Matmuls] = ()  # Each layer's, while the weights are fixed.
        tp, sep, device = mesh.tp, mesh.sep, mesh.device
        divide = partial(Heads.of, model.num_attention_heads, model.num_key_value_heads)
        shares = divide(tp.size * sep.size)[tp.index * sep.size :][: sep.size]
        self.heads = shares[sep.index]
        self._exchange = HeadExchange(sep, divide(tp.size)[tp.index], shares, device)
        self._kv_of_query = None if self.heads.regular else torch.tensor(self.heads.kv_of_query, device=device)
        self.multiple = token_multiple(mesh.layout, device.type, fp8)
        self._rotary = rotary_table(model.rope, model.head_dim, max(seq_len, self.multiple)).to(device)
        self._comm_stream = CommStream(device)

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """Forward passes run within this, and share the weights' fp8 casts."""
        layers = self.model.num_hidden_layers
        # Evaluation is of the weights as they are saved, so never in fp8.
        in_fp8 = self._fp8 and torch.is_grad_enabled()
        # The last block's forward pass stays in bf16: its rounding costs the loss far more than any other's.
        self._matmuls = [Fp8Matmuls()] * (layers - 1) + [Fp8Gradients()] if in_fp8 else [Matmuls()] * layers
        try:
            yield
        finally:
            self._matmuls = ()

    def forward(
        self, chunk: int, hidden: Tensor | None, batch: MicroBatch, deferred: list[Callable[[], None]] | None = None
    ) -> Tensor:
        """[this rank's tokens, hidden] in and out. The first chunk takes no input; the last ends before the head."""
        model, tp = self.model, self.mesh.tp
        if hidden is None:
            embedding = Embedding(self.weights[EMBEDDING], tp, model.vocab_size, model.pad_token_id)
            hidden = embedding(batch.input_ids[batch.segment])
        rotary, update = self._rotary[batch.positions], None
        for layer in self.chunk_layers[chunk]:
            this = Pass(tp, self._comm_stream, self._matmuls[layer], deferred, training=torch.is_grad_enabled())
            if self.recompute:
                hidden = Recomputed.apply(hidden, partial(self._whole_block, layer, rotary, batch), this)
            else:
                hidden, update = self._block(layer, rotary, batch, hidden, update, this)
        if chunk == len(self.chunk_layers) - 1:
            return self._norm(FINAL_NORM, hidden, update)[1]
        return hidden if update is None else hidden + update

    def loss(self, hidden: Tensor, batch: MicroBatch, scale: Scale | None) -> tuple[Tensor, Tensor | None]:
        weight = self.weights[EMBEDDING if self.model.tie_word_embeddings else HEAD]
        return Head(weight, self.mesh.tp, self.model.vocab_size)(hidden, batch, scale)

    def _block(
        self, layer: int, rotary: Tensor, batch: MicroBatch, hidden: Tensor, update: Tensor | None, this: Pass
    ) -> tuple[Tensor, Tensor]:
        """Takes and gives the residual stream and an update to it, which the next norm adds as it reads them."""
        at = f"model.layers.{layer}."
        hidden, normed = self._norm(at + "input_layernorm.weight", hidden, update)
        qkv = self._linear(ColumnLinear, at + "qkv", normed, this)
        attended = self._attention(layer, qkv.unflatten(1, (-1, self.model.head_dim)), rotary, batch, this)
        update = self._linear(RowLinear, at + "self_attn.o_proj", attended.flatten(1), this)
        hidden, normed = self._norm(at + "post_attention_layernorm.weight", hidden, update)
        inner = SwiGlu.apply(self._linear(ColumnLinear, at + "gate_up", normed, this))
        return hidden, self._linear(UnreadRowLinear if this.replaying else RowLinear, at + "mlp.down_proj", inner, this)

    def _whole_block(self, layer: int, rotary: Tensor, batch: MicroBatch, hidden: Tensor, this: Pass) -> Tensor:
        return torch.add(*self._block(layer, rotary, batch, hidden, None, this))

    def _attention(self, layer: int, qkv: Tensor, rotary: Tensor, batch: MicroBatch, this: Pass) -> Tensor:
        model, queries, keys = self.model, len(self.heads.query), len(self.heads.kv)
        qkv = self._exchange.to_heads(qkv)
        if model.qk_norm:
            at = f"model.layers.{layer}.self_attn."
            query, key, value = qkv.split([queries, keys, keys], 1)
            query, key = self._norm(at + "q_norm.weight", query)[1], self._norm(at + "k_norm.weight", key)[1]
            qkv = torch.cat((query, key, value), 1)
        query, key, value = SplitAndRotate.apply(qkv, rotary, queries, keys)
        if self._kv_of_query is not None:
            key, value = key.index_select(1, self._kv_of_query), value.index_select(1, self._kv_of_query)
        if model.attention_dropout and this.training:
            seed_of = partial(self._dropout_seed, layer)
            attended = attend_with_dropout(
                query, key, value, batch, model.windows[layer], model.attention_dropout, seed_of
            )
        else:
            attended = attend(query, key, value, batch, model.windows[layer], self.seq_len)
        return self._exchange.to_tokens(attended)

    def _linear(self, kind: type[torch.autograd.Function], name: str, x: Tensor, this: Pass) -> Tensor:
        y = kind.apply(x, self.weights[name + ".weight"], this)
        bias = self.weights.get(name + ".bias")
        return y if bias is None else AddBias.apply(y, bias)

    def _norm(self, name: str, x: Tensor, update: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return AddAndNorm.apply(x, update, self.weights[name], self.model.rms_norm_eps)

    def _dropout_seed(self, layer: int, origin: tuple[int, int], head: int) -> int:
        return xxhash.xxh3_64_intdigest(repr((self.seed, origin, layer, self.heads.query[head])).encode())
