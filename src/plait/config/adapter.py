"""A LoRA adapter with nothing left open. Names are those in transformers' class, which peft would wrap."""

import math
from collections import Counter
from functools import cached_property

from pydantic import BaseModel, Field


class Matrix(BaseModel, frozen=True):
    """What can be adapted: a linear layer, or else a parameter of another module, such as all of a layer's experts."""

    name: str  # Of the linear layer, or of the parameter.
    outputs: int
    inputs: int
    experts: int = 0
    transposed: bool = False  # The class holds it as [inputs, outputs].
    is_parameter: bool = False  # peft reaches it through `target_parameters`.
    # The linear layers that it was in transformers 4, if peft's `target_modules` still knows it by those.
    former_names: tuple[str, ...] = ()

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0] if self.is_parameter else self.name

    @property
    def tensor(self) -> str:
        return self.name if self.is_parameter else f"{self.name}.weight"


class Target(BaseModel, frozen=True):
    """The matrix acts as if `scale * B @ A` were added to it."""

    matrix: Matrix
    rank: int
    alpha: float

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of A and B in peft. With experts, A is really [experts, rank, inputs], and B [outputs, rank, experts]."""
        ranks = self.rank * max(1, self.matrix.experts)
        return (ranks, self.matrix.inputs), (self.matrix.outputs, ranks)


class Adapter(BaseModel, frozen=True):
    targets: tuple[Target, ...]  # Within a module, in the order of its parameters.
    use_rslora: bool = False
    dropout: float = Field(0.0, ge=0, lt=1)
    # The full names of modules that train as a whole. Each gets its own copy of a tied weight.
    modules_to_save: tuple[str, ...] = ()

    def scale(self, target: Target) -> float:
        return target.alpha / (math.sqrt(target.rank) if self.use_rslora else target.rank)

    def saves(self, name: str) -> bool:
        """Whether a tensor or a module lies in one of `modules_to_save`."""
        return any(f"{name}.".startswith(f"{module}.") for module in self.modules_to_save)

    @cached_property
    def paths(self) -> dict[str, str]:
        """By the name of each target's matrix, what peft puts before ".lora_A.weight" and ".lora_B.weight".

        It wraps a module once for each adapted parameter, so the first of those lies deepest.
        """
        paths, wrappers = {}, Counter[str]()
        for matrix in (target.matrix for target in reversed(self.targets)):
            paths[matrix.name] = matrix.module + ".base_layer" * wrappers[matrix.module]
            wrappers[matrix.module] += 1
        return paths
