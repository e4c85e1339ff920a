"""All that the pipeline knows of a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from plait.data.batch import MicroBatch


class Stage(Protocol):
    """The chunks of a model that one rank runs. Activations are [this rank's tokens, hidden_size]."""

    @property
    def hidden_size(self) -> int: ...

    def fixed_weights(self) -> AbstractContextManager[None]:
        """Forward passes run within this, and may share what they derive from the weights."""

    def forward(
        self, chunk: int, hidden: Tensor | None, batch: MicroBatch, deferred: list[Callable[[], None]] | None = None
    ) -> Tensor:
        """The first chunk takes no `hidden`. Given `deferred`, the backward pass leaves its weight gradients there."""

    def loss(self, hidden: Tensor, batch: MicroBatch, scale: float | Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From the last chunk's output: the summed loss and, given a `scale`, the gradient of `scale * loss`."""
