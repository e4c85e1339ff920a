"""The training state and step of any `nn.Module`. `plait.Engine` and `plait train` both make their steps here."""

from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor, nn

from plait.checkpoint.trainer_state import TrainerState
from plait.optim.adamw import Hyperparameters
from plait.state.buffers import FlatBuffers
from plait.state.module import BoundModule, take_first_ranks_weights
from plait.train.core import Core, Outcome


class ModuleCore(Core):
    """After `bind`, a step is `bound.backward` for each loss, `update`, then `end_step`."""

    bound: BoundModule

    def bind(self, module: nn.Module, read_initial: Callable[[], Mapping[str, Tensor]]) -> TrainerState | None:
        """Resume, or else start from the tensors that `read_initial` gives on rank 0. Then take the module over."""
        initial: dict[str, Tensor] = {}

        def initialise(buffers: FlatBuffers) -> None:
            initial.update(read_initial())
            take_first_ranks_weights(initial, self.mesh, buffers)

        resumed = self.restore(initialise)
        self.bound = BoundModule(module, self.overlap, resumed.extras if resumed else initial)
        return resumed

    def update(
        self,
        groups: Sequence[tuple[Hyperparameters, Collection[str]]],
        loss: Tensor,
        max_grad_norm: float | None,
        *,
        stop: bool = False,
    ) -> Outcome:
        outcome = super().update(groups, loss, max_grad_norm, stop=stop)
        self.bound.after_update()
        return outcome

    def _end_backward(self) -> Collection[str]:
        return self.bound.before_update()

    def _extras(self) -> dict[str, Tensor]:
        return self.bound.extras()
