"""One layer of the decoder: residual branches, each a list of parts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from plait.model.parts.norm import AddThenNorm, Norm
from plait.model.parts.part import Cost, Forward, Parameter, Part, Scope, Sizes
from plait.ops.linear import Pass

# The residual stream, and the last branch's output, which is yet to be added to it. If the next branch starts with
# a norm, that adds it in the same pass over memory.
Stream = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class Layer:
    """For each branch in turn: `hidden = hidden + last(...(first(hidden)))`."""

    branches: tuple[tuple[Part, ...], ...]

    @classmethod
    def of(cls, *branches: Sequence[Part]) -> "Layer":
        return cls(tuple(map(tuple, branches)))

    @property
    def parts(self) -> list[Part]:
        return [part for branch in self.branches for part in branch]

    def parameters(self, tp: int) -> Iterator[Parameter]:
        return (parameter for part in self.parts for parameter in part.parameters(tp))

    def build(self, scope: Scope) -> Callable[[Stream, Pass], Stream]:
        branches = [_build_branch(branch, scope, ends_layer=False) for branch in self.branches[:-1]]
        branches.append(_build_branch(self.branches[-1], scope, ends_layer=True))

        def forward(stream: Stream, run: Pass) -> Stream:
            for start, forwards in branches:
                hidden, x = start(*stream)
                for part in forwards:
                    x = part(x, run)
                stream = hidden, x
            return stream

        return forward

    def cost(self, sizes: Sizes) -> Cost:
        costs = [part.cost(sizes) for part in self.parts]
        total, last = Cost().plus(*costs)._replace(temporary=max(cost.temporary for cost in costs)), costs[-1]
        return total._replace(skipped_weights=last.skipped_weights, skipped_tp=last.skipped_tp)


def settled(stream: Stream) -> Tensor:
    hidden, update = stream
    return hidden if update is None else hidden + update


def _build_branch(parts: Sequence[Part], scope: Scope, *, ends_layer: bool) -> tuple[AddThenNorm, list[Forward]]:
    """What gives the stream and the branch's input, and the forward passes that follow."""
    start: AddThenNorm = _add
    if isinstance(parts[0], Norm) and parts[1:]:
        start, parts = parts[0].build_with_add(scope), parts[1:]
    *inner, last = parts
    return start, [*(part.build(scope) for part in inner), last.build(replace(scope, ends_layer=ends_layer))]


def _add(hidden: Tensor, update: Tensor | None) -> tuple[Tensor, Tensor]:
    total = settled((hidden, update))
    return total, total
