"""A model's parameters as the shard map needs to know them."""

import math
from dataclasses import dataclass

from plait.layout.degrees import ReduceGroup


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
    """What the model computes with: one tensor, or several stacked along dimension 0 (fused QKV, gate and up)."""

    name: str
    tensors: tuple[TensorSpec, ...]
    chunks: tuple[int, ...] = (0,)  # The pipeline chunk of each use, so a tied embedding has two.
    frozen: bool = False
    layer: int | None = None  # The number of its block. None for the embedding, the final norm and the head.
    group: ReduceGroup = "data"

    def local_shape(self, tp_index: int) -> tuple[int, ...]:
        first, *others = (tensor.local_shape(tp_index) for tensor in self.tensors)
        return (first[0] + sum(shape[0] for shape in others), *first[1:]) if others else first
