"""Dispatch: sorting tokens by the experts that they chose, and exchanging them with the ranks that hold those."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.layout.degrees import split
from plait.ops.grouped import sum_rows
from plait.ops.linear import Gradients
from plait.parallel.comm_stream import CommStream
from plait.parallel.group import Group

Move = Callable[[Tensor], Tensor]


def moved(x: Tensor, move: Move, transposed: Move) -> Tensor:
    """Differentiably, for a `move` that only copies and adds. Its gradient is then the `transposed` move."""
    return _Moved.apply(x, move, transposed)


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, move: Move, transposed: Move) -> Tensor:
        ctx.transposed = transposed
        return move(x.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return ctx.transposed(gradient), None, None


class Sorting(NamedTuple):
    """A row for each choice of each token, sorted by expert."""

    choices: Tensor  # Each row's choice, counted over all tokens.
    tokens: Tensor  # Each row's token.
    places: Tensor  # [tokens, choices of each]: their rows.
    offsets: Tensor  # Where each expert's rows start, and the last one's end.

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> "Sorting":
        """`chosen` is [tokens, choices of each]. The host does not wait."""
        keys, choices = chosen.flatten().int().sort(stable=True)
        places = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=chosen.device))
        bounds = torch.arange(experts + 1, dtype=keys.dtype, device=chosen.device)
        offsets = torch.searchsorted(keys, bounds, out_int32=True)
        return cls(choices, choices // chosen.shape[1], places.view(chosen.shape), offsets)

    def spread(self, x: Tensor) -> Tensor:
        """Copy each token to its rows."""
        return x.index_select(0, self.tokens)

    def collect(self, rows: Tensor) -> Tensor:
        """Add up each token's rows."""
        return sum_rows(rows, self.places)

    def sorted(self, weights: Tensor) -> Tensor:
        """From [tokens, choices of each] to [rows], differentiably."""
        return moved(weights, lambda x: x.take(self.choices), lambda gradient: gradient.take(self.places))


class Exchange:
    """The all-to-all of one micro-batch in one layer. Making it is a collective, and the layer's one host wait."""

    def __init__(self, group: Group, comm_stream: CommStream, chosen: Tensor, experts: int) -> None:
        self._group, self._comm_stream, self._sorting = group, comm_stream, Sorting.of(chosen, experts)
        shares = [slice(share.start, share.stop) for share in split(experts, group.size)]
        counts = group.concatenate(self._sorting.offsets.diff()[None])  # [ranks, experts]
        on_host, arriving = counts.cpu(), counts[:, shares[group.index]]
        self._sent = [int(on_host[group.index, share].sum()) for share in shares]
        self._received = on_host[:, shares[group.index]].sum(1).tolist()
        held = torch.arange(arriving.shape[1], device=chosen.device).repeat(group.size)
        # Each row that arrives is a token to this rank, with one choice among the experts that it holds.
        self.chosen = held.repeat_interleave(arriving.flatten(), output_size=sum(self._received))[:, None]

    def start(self, x: Tensor, weights: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
        """Send tokens and their weights to their experts. Call the result for those that arrive.

        What is computed in between overlaps the transfer, and so does its backward pass the gradients' return.
        """
        sorting, transfer = self._sorting, _Transfer(self._comm_stream, self._to_experts, self._to_tokens)
        link = _Start.apply(transfer, moved(x, sorting.spread, sorting.collect), sorting.sorted(weights)[:, None])
        return lambda: _Finish.apply(transfer, link)

    def collect(self, rows: Tensor) -> Tensor:
        """Return the experts' results, and add up each token's."""
        return self._sorting.collect(self._to_tokens(rows))

    def spread(self, x: Tensor) -> Tensor:
        """The transpose of `collect`."""
        return self._to_experts(self._sorting.spread(x))

    def _to_experts(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows, self._sent, self._received)

    def _to_tokens(self, rows: Tensor) -> Tensor:
        return self._all_to_all(rows, self._received, self._sent)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        width = rows.shape[1]
        sizes = [count * width for count in sent], [count * width for count in received]
        return self._group.all_to_all(rows.contiguous().view(-1), *sizes).view(-1, width)


class _Transfer:
    """Moves tensors on the communication stream: `there` in the forward pass, and `back` in the backward pass."""

    def __init__(self, comm_stream: CommStream, there: Move, back: Move) -> None:
        self._comm_stream, self.there, self.back = comm_stream, there, back

    def start(self, move: Move, tensors: Sequence[Tensor]) -> None:
        outgoing, incoming = [x.detach() for x in tensors], list[Tensor]()
        self._pending = self._comm_stream.submit(lambda: incoming.extend(map(move, outgoing))), incoming, outgoing

    def finish(self) -> tuple[Tensor, ...]:
        wait, incoming, _ = self._pending
        wait()
        del self._pending  # Only now may the outgoing tensors be freed.
        return tuple(incoming)


class _Start(torch.autograd.Function):
    """It gives an empty tensor, which links it to `_Finish`. In the backward pass the two trade roles."""

    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, *tensors: Tensor) -> Tensor:
        ctx.transfer = transfer
        transfer.start(transfer.there, tensors)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        return None, *ctx.transfer.finish()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfer: _Transfer, link: Tensor) -> tuple[Tensor, ...]:
        ctx.transfer = transfer
        return transfer.finish()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        ctx.transfer.start(ctx.transfer.back, gradients)
        return None, gradients[0].new_empty(0)
