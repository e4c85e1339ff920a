"""The two ends of the decoder, each cut along the vocabulary under tensor parallelism."""

from typing import Any

import torch
from torch import Tensor

from plait.data.batch import MicroBatch
from plait.data.documents import IGNORED
from plait.layout.degrees import aligned_split
from plait.ops import kernels
from plait.ops.matmuls import add_matmul, matmul
from plait.parallel.group import Group
from plait.state.reducer import Weight

# Logits held at once. Each slice of rows reads and writes the head's whole gradient, so a GPU wants them large.
LOGITS_AT_ONCE = {"cuda": 1 << 29, "cpu": 1 << 22}
_FROZEN_LOGITS_AT_ONCE = 1 << 27  # A frozen head has no such gradient.

Scale = float | Tensor


def logit_rows(vocab_size: int, tp: int, device: str, frozen: bool = False) -> int:
    """How many tokens' logits exist at once. It goes by the widest share, since all tp ranks must slice alike."""
    widest = max(map(len, aligned_split(vocab_size, tp)))
    logits = min(LOGITS_AT_ONCE[device], _FROZEN_LOGITS_AT_ONCE) if frozen else LOGITS_AT_ONCE[device]
    return max(256, logits // widest // 256 * 256)


class LookUp:
    def __init__(self, weight: Weight, tp: Group, vocab_size: int, pad_token_id: int | None) -> None:
        self.weight = weight
        self.tp = tp
        self.rows = aligned_split(vocab_size, tp.size)[tp.index]
        self.pad_token_id = -1 if pad_token_id is None else pad_token_id % vocab_size

    def __call__(self, ids: Tensor) -> Tensor:
        # Autograd calls a backward pass only for the sake of some input, and token ids have no gradient.
        return _LookUp.apply(torch.empty(0, device=ids.device, requires_grad=True), ids, self)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, ids: Tensor, table: LookUp) -> Tensor:
        rows, here = _within(ids, table.rows)
        ctx.table, ctx.rows = table, rows
        ctx.trained = here & (ids != table.pad_token_id)  # As in transformers, look-ups do not train the padding row.
        return table.tp.reduce_scatter(table.weight.value[rows].masked_fill_(~here[:, None], 0))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if not (table := ctx.table).weight.trains:
            return None, None, None
        gradient = table.tp.concatenate(gradient).float().masked_fill(~ctx.trained[:, None], 0)
        table.weight.gradient.index_add_(0, ctx.rows, gradient)
        table.weight.gradient_ready()
        return None, None, None


class HeadAndLoss:
    """The output matrix and the cross entropy in one, a slice of rows at a time, so the full logits never exist."""

    def __init__(
        self, weight: Weight, tp: Group, vocab_size: int, logit_scale: float = 1, softcap: float | None = None
    ) -> None:
        self.weight = weight
        self.tp = tp
        self._form = logit_scale, softcap
        self.columns = aligned_split(vocab_size, tp.size)[tp.index]
        self._at_once = logit_rows(vocab_size, tp.size, weight.device.type, not weight.trains)

    @torch.no_grad()
    def __call__(
        self, hidden: Tensor, batch: MicroBatch, scale: Scale | None, *, trains_alone: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """This rank's part of the summed loss.

        With a `scale`, the gradient of `scale * loss` is made at the same time: the weight's is added to its
        buffer, and that of `hidden` is returned. If the head `trains_alone`, zeros stand for that.
        """
        everything, targets = self.tp.concatenate(hidden.detach()), batch.targets[batch.segment]
        matrix, picked = self.weight.value, batch.target_rows
        inputs, targets = (everything, targets) if picked is None else (everything[picked], targets[picked])
        loss = torch.zeros((), dtype=torch.float64, device=hidden.device)
        gradient = torch.empty_like(inputs)
        for start in range(0, len(inputs), self._at_once):
            rows = slice(start, start + self._at_once)
            loss += self._loss_of_rows(
                matrix, inputs[rows], targets[rows], scale, None if trains_alone else gradient[rows]
            )
        if scale is None:
            return loss, None
        if self.weight.trains:
            self.weight.gradient_ready()
        if trains_alone:
            return loss, torch.zeros_like(hidden)
        if picked is not None:
            gradient = torch.zeros_like(everything).index_copy_(0, picked, gradient)
        return loss, self.tp.reduce_scatter(gradient)

    def _loss_of_rows(
        self, matrix: Tensor, inputs: Tensor, targets: Tensor, scale: Scale | None, input_gradient: Tensor | None
    ) -> Tensor:
        logits = matmul(inputs, matrix.T)
        columns, here = _within(targets, self.columns)
        log_total, target_logit = kernels.logit_statistics(logits, columns, *self._form)
        if self.tp.size > 1:
            log_total = self.tp.concatenate(log_total[None]).logsumexp(0)
        if scale is not None:
            weights = (targets != IGNORED) * scale
            kernels.logits_to_gradient(logits, log_total, targets - self.columns.start, weights, *self._form)
            if input_gradient is not None:
                input_gradient.copy_(matmul(logits, matrix))
            if self.weight.trains:
                add_matmul(self.weight.gradient, logits.T, inputs)
        return torch.where(here, log_total - target_logit, 0).sum(dtype=torch.float64)


def _within(ids: Tensor, held: range) -> tuple[Tensor, Tensor]:
    """Each id as a valid index into the rows held, and whether it truly is one of them."""
    return (ids - held.start).clamp_(0, len(held) - 1), (ids >= held.start) & (ids < held.stop)
