"""Runs a model's parts on one rank: a stage of the pipeline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from plait.data.batch import MicroBatch
from plait.layout.alignment import token_multiple
from plait.model.architecture import Architecture
from plait.model.parts.layer import Stream, settled
from plait.model.parts.part import Scope
from plait.ops.balance import Balance
from plait.ops.fp8 import Fp8Gradients, Fp8Matmuls
from plait.ops.linear import Pass, Recomputed
from plait.ops.matmuls import Matmuls
from plait.ops.vocabulary import Scale
from plait.parallel.comm_stream import CommStream
from plait.parallel.mesh import Mesh
from plait.state.reducer import Weight


class Decoder:
    """`chunk_layers` gives the layers of every chunk of the model. This rank builds those of its own chunks."""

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
        buffers: Mapping[str, Tensor] | None = None,
        balance: Balance | None = None,
    ) -> None:
        self._chunk_layers, self._tp, self._recompute, self._fp8 = chunk_layers, mesh.tp, recompute, fp8
        self.hidden_size = model.head.hidden
        self.multiple = token_multiple(mesh.layout, mesh.device.type, fp8)
        self._rotary_tables = {it: it.table(max(seq_len, self.multiple)).to(mesh.device) for it in model.rotaries}
        self._comm_stream = CommStream(mesh.device)
        self._matmuls = Matmuls(), Matmuls()  # For all layers but the model's last, and for that one.
        self._last_layer = len(model.layers) - 1
        buffers = model.initial_buffers(mesh.device) if buffers is None else buffers
        scope = Scope(mesh, weights, model.rotaries, seq_len, seed, buffers=buffers, balance=balance)
        mine = (layer for layers in chunk_layers[mesh.pp.index :: mesh.pp.size] for layer in layers)
        self._layers = {layer: model.layers[layer].build(replace(scope, layer=layer)) for layer in mine}
        if mesh.pp.index == 0:
            self._embedding = model.embedding.build(scope)
        if mesh.pp.index == mesh.pp.size - 1:
            self._final_norm, self._head = model.final_norm.build_with_add(scope), model.head.build(scope)

    @contextmanager
    def fixed_weights(self) -> Iterator[None]:
        """Forward passes run within this, and share the weights' fp8 casts."""
        plain = self._matmuls
        if self._fp8 and torch.is_grad_enabled():  # Evaluation is of the weights as they are saved, so never in fp8.
            # The last layer's forward pass stays in bf16: its rounding costs the loss far more than any other's.
            self._matmuls = Fp8Matmuls(), Fp8Gradients()
        try:
            yield
        finally:
            self._matmuls = plain

    def forward(
        self, chunk: int, hidden: Tensor | None, batch: MicroBatch, deferred: list[Callable[[], None]] | None = None
    ) -> Tensor:
        """[this rank's tokens, hidden] in and out. The first chunk takes no input; the last ends before the head."""
        angles = [table[rotary.rows(batch)] for rotary, table in self._rotary_tables.items()]
        training = torch.is_grad_enabled()
        runs = [Pass(batch, angles, self._tp, self._comm_stream, it, deferred, training) for it in self._matmuls]
        stream: Stream = (self._embedding(batch.input_ids[batch.segment], runs[0]) if hidden is None else hidden), None
        for layer in self._chunk_layers[chunk]:
            run = runs[layer == self._last_layer]
            if self._recompute:
                stream = Recomputed.apply(stream[0], partial(self._whole_layer, layer), run), None
            else:
                stream = self._layers[layer](stream, run)
        return self._final_norm(*stream)[1] if chunk == len(self._chunk_layers) - 1 else settled(stream)

    def loss(self, hidden: Tensor, batch: MicroBatch, scale: Scale | None) -> tuple[Tensor, Tensor | None]:
        return self._head(hidden, batch, scale)

    def _whole_layer(self, layer: int, hidden: Tensor, run: Pass) -> Tensor:
        return settled(self._layers[layer]((hidden, None), run))
