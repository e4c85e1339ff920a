"""An `nn.Module` at ZeRO stages 2 and 3. Its passes may differ from rank to rank, so the ranks go in lockstep."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from plait.state.gather_on_use import GatherOnUse
from plait.state.module import BoundModule
from plait.state.reducer import ChunkPass, GradientReducer, Weight
from plait.state.stage2 import Stage2Reducer
from plait.state.stage3 import Stage3Reducer


def bind(module: nn.Module, reducer: GradientReducer, buffer_values: Mapping[str, Tensor]) -> BoundModule:
    if isinstance(reducer, Stage3Reducer):
        return Stage3Module(module, reducer, buffer_values)
    if isinstance(reducer, Stage2Reducer):
        return Stage2Module(module, reducer, buffer_values)
    return BoundModule(module, reducer, buffer_values)


class Stage2Module(BoundModule):
    def __init__(self, module: nn.Module, reducer: Stage2Reducer, buffer_values: Mapping[str, Tensor]) -> None:
        super().__init__(module, reducer, buffer_values)
        self._lockstep, reducer.lockstep.enabled = reducer.lockstep, True

    def end_passes(self) -> None:
        self._lockstep.finish()


class Stage3Module(Stage2Module):
    def __init__(self, module: nn.Module, reducer: Stage3Reducer, buffer_values: Mapping[str, Tensor]) -> None:
        super().__init__(module, reducer, buffer_values)
        self._on_use = GatherOnUse({it: reducer.weights[name] for name, it in self.parameters.items()}, reducer)

    def running(self, *, training: bool, is_last: bool) -> AbstractContextManager[None]:
        self.reducer.begin_pass([ChunkPass(0, "backward" if training else "forward")] * (1 if is_last else 2))
        return self._on_use.saving_no_weights() if training else nullcontext()

    def before_update(self) -> set[str]:
        used, self._can_watch = super().before_update(), False  # No all-gather follows the update.
        return used

    def _data_of(self, weight: Weight) -> Tensor:
        """Code that gets around torch's calls then reads NaN, and not some other layer."""
        return torch.full((), torch.nan, dtype=weight.dtype, device=weight.device).expand(weight.shape)
