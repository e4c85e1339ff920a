"""A model's parameters as the shard map needs to know them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

EXPERT = "{expert}"  # Stands for an expert's number in the name of a tensor.


@dataclass(frozen=True)
class TensorSpec:
    """A tensor as a checkpoint names it, and the window of it that each tensor-parallel rank holds.

    Windows run along `dim`. Along dimension 0 they may overlap their neighbours. With none, every rank holds it all.
    """

    name: str
    shape: tuple[int, ...]
    dim: int = 0
    windows: tuple[tuple[int, int], ...] = ()

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def of_expert(self, number: int) -> "TensorSpec":
        return TensorSpec(self.name.replace(EXPERT, str(number)), self.shape, self.dim, self.windows)

    def local_shape(self, tp_index: int) -> tuple[int, ...]:
        if not self.windows:
            return self.shape
        start, stop = self.windows[tp_index]
        return (*self.shape[: self.dim], stop - start, *self.shape[self.dim + 1 :])

    def flat_window(self, tp_index: int) -> range:
        """The elements held, for a tensor that is whole or cut along dimension 0."""
        if not self.windows:
            return range(self.numel)
        start, stop = self.windows[tp_index]
        row = math.prod(self.shape[1:])
        return range(start * row, stop * row)


@dataclass(frozen=True)
class ParameterSpec:
    """What the model computes with: one tensor, or several stacked along dimension 0 (fused QKV, gate and up).

    With `experts`, the `tensors` describe one expert, and have EXPERT in their names. The parameter then has a further
    first dimension, over the experts that a rank holds.
    """

    name: str
    tensors: tuple[TensorSpec, ...]
    chunks: tuple[int, ...] = (0,)  # The pipeline chunk of each use, so a tied embedding has two.
    frozen: bool = False
    layer: int | None = None  # The number of its block. None for the embedding, the final norm and the head.
    experts: int = 0

    @property
    def numel(self) -> int:
        return max(1, self.experts) * sum(tensor.numel for tensor in self.tensors)

    def whole_tensors(self, experts: range | None = None) -> Iterator[TensorSpec]:
        """Its tensors by their real names, in order: those of all its experts, or of the given ones."""
        if not self.experts:
            return iter(self.tensors)
        numbers = range(self.experts) if experts is None else experts
        return (tensor.of_expert(number) for number in numbers for tensor in self.tensors)

    def local_shape(self, tp_index: int, experts: range | None = None) -> tuple[int, ...]:
        first, *others = (tensor.local_shape(tp_index) for tensor in self.tensors)
        fused = (first[0] + sum(shape[0] for shape in others), *first[1:]) if others else first
        return (self.experts if experts is None else len(experts), *fused) if self.experts else fused


def tensors_of(parameters: Iterable[ParameterSpec]) -> dict[str, TensorSpec]:
    return {tensor.name: tensor for parameter in parameters for tensor in parameter.whole_tensors()}
