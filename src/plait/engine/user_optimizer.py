"""A user's `torch.optim.AdamW` and scheduler, which say how to update while the sharded optimizer does it."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, ReduceLROnPlateau

from plait.errors import PlaitError
from plait.optim.adamw import Hyperparameters


class UserOptimizer:
    def __init__(
        self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None, parameters: Mapping[str, Tensor]
    ) -> None:
        if type(optimizer) is not torch.optim.AdamW:
            raise PlaitError(
                f"the engine updates as torch.optim.AdamW does; give it that, not {type(optimizer).__name__}"
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise PlaitError(
                "the engine cannot resume ReduceLROnPlateau; leave scheduler= out, and keep the rate in engine.state"
            )
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise PlaitError("the scheduler belongs to another optimizer; make it for the one that you give the engine")
        self._optimizer, self._scheduler = optimizer, scheduler
        self._names = {parameter: name for name, parameter in parameters.items()}
        self.trained = {name for _, names in self._read_groups() for name in names}
        if not self.trained:
            raise PlaitError("there is nothing to train; give the optimizer some parameter that requires a gradient")

    @property
    def has_unknown_scheduler(self) -> bool:
        return self._scheduler is None and any("initial_lr" in group for group in self._optimizer.param_groups)

    def fast_forward(self, steps: int) -> None:
        """Step the scheduler up to a resumed step. That needs no saved state, and lets the run change its schedule."""
        if self._scheduler:
            with warnings.catch_warnings(action="ignore"):  # That the optimizer has not stepped.
                for _ in range(_steps_of(self._scheduler), steps):
                    self._scheduler.step()

    def groups(self, steps_done: int) -> list[tuple[Hyperparameters, list[str]]]:
        """The settings of the update that is about to be made."""
        if self._scheduler and (scheduled := _steps_of(self._scheduler)) != steps_done:
            raise PlaitError(
                f"the scheduler has made {scheduled} steps and the engine {steps_done}, so a resumed run would get "
                "other rates; call scheduler.step() once after each engine.step()"
            )
        groups = self._read_groups()
        if late := [name for _, names in groups for name in names if name not in self.trained]:
            raise PlaitError(
                f"{late[0]} was frozen, or not in the optimizer, when the engine was made. Close the engine and make "
                "a new one, which resumes; or start with the parameter trained, and freeze it once the engine is made"
            )
        self._optimizer._opt_called = True  # type: ignore[attr-defined]  # Or schedulers warn that it never steps.
        return groups

    def _read_groups(self) -> list[tuple[Hyperparameters, list[str]]]:
        if any(self._optimizer.state.values()):
            raise PlaitError("the optimizer has moments of its own, which the engine would ignore; give it a new one")
        groups = []
        for group in self._optimizer.param_groups:
            if option := next((it for it in ("amsgrad", "maximize", "differentiable") if group.get(it)), None):
                raise PlaitError(f"the engine's AdamW has no {option}; make the optimizer without it")
            if any(parameter not in self._names for parameter in group["params"]):
                raise PlaitError("the optimizer has a parameter that the model lacks; put all in one nn.ModuleDict")
            betas = float(group["betas"][0]), float(group["betas"][1])
            settings = Hyperparameters(float(group["lr"]), betas, float(group["eps"]), float(group["weight_decay"]))
            # A list may name a tied parameter twice.
            groups.append(
                (settings, list(dict.fromkeys(self._names[it] for it in group["params"] if it.requires_grad)))
            )
        return groups


def _steps_of(scheduler: LRScheduler) -> int:
    return _steps_of(scheduler._schedulers[0]) if isinstance(scheduler, ChainedScheduler) else scheduler.last_epoch
