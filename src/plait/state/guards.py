"""Guards against a user's code reading weights before their all-gather, or gradients that the engine has taken."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from plait import compat
from plait.errors import PlaitError
from plait.state.reducer import GradientReducer, Weight
from plait.state.unit_buffers import count_views

# Calls that read no values. Were they to wait, a `zero_grad()` after the step would undo all overlap.
DESCRIBING = {
    *(getattr(Tensor, name).__get__ for name in ("device", "dtype", "grad", "ndim", "requires_grad", "shape")),
    *(Tensor.dim, Tensor.is_floating_point, Tensor.numel, Tensor.size),
}


class AllGatherGuard:
    """Makes the first use of each parameter after an update wait for its all-gather, whoever makes it.

    Until then the parameter belongs to a subclass that sees every torch call on it. Module hooks would miss a parent
    that uses its child's weight, and a reference that the user keeps.
    """

    def __init__(self, module: nn.Module, weights: Mapping[nn.Parameter, Weight], reducer: GradientReducer) -> None:
        self._weights, self._reducer = weights, reducer
        self._awaited_class = _awaited_class(self._await)
        self._own_views = self._count_views()
        self._is_plain = all(type(parameter) is nn.Parameter for parameter in weights) and not any(
            isinstance(inner, torch.jit.ScriptModule) for inner in module.modules()
        )

    def can_watch(self) -> bool:
        """Whether every read goes through a parameter. Compiled code does not, nor does a kept `weight.detach()`.

        Ask while no gather is in flight, since those hold views too.
        """
        return self._is_plain and not _has_compiled() and self._count_views() <= self._own_views

    def watch(self) -> None:
        for parameter in self._weights:
            parameter.__class__ = self._awaited_class

    def await_all(self) -> None:
        self._reducer.await_gathers()
        for parameter in self._weights:
            if type(parameter) is self._awaited_class:
                parameter.__class__ = nn.Parameter

    def _await(self, parameter: nn.Parameter) -> None:
        if buckets := self._weights[parameter].buckets:
            self._reducer.await_gathers(buckets[-1])
        parameter.__class__ = nn.Parameter

    def _count_views(self) -> int:
        return count_views(self._reducer.buffers.parameters)


def _awaited_class(wait: Callable[[nn.Parameter], None]) -> type[nn.Parameter]:
    @torch.compiler.disable
    def call(function: Any, arguments: Any, options: Any) -> Any:
        if function in DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **options)
        for argument in tree_leaves((arguments, options)):
            if type(argument) is AwaitedParameter:
                wait(argument)
        return function(*arguments, **options)

    class AwaitedParameter(nn.Parameter):
        def __new__(cls, *arguments: Any, **options: Any) -> Any:
            return nn.Parameter(*arguments, **options)  # A copy has nothing to wait for.

        @classmethod
        def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(function, args, kwargs or {})

    return AwaitedParameter


def _has_compiled() -> bool:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.counters["stats"]["unique_graphs"] > 0


class HeldGradient(Tensor):
    """A parameter's `.grad` from a backward pass until the step. Given None, `clip_grad_norm_` would do nothing."""

    @classmethod
    def of(cls, parameter: Tensor) -> Tensor:
        return parameter.new_full((), torch.nan).expand(parameter.shape).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compat.is_compiling():  # The compiler looks at the shape of every parameter's gradient.
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        raise PlaitError(
            "the engine holds the gradients, so `.grad` cannot be read or changed. Remove optimizer.step(), "
            "clip_grad_norm_ and any GradScaler: engine.step() updates, clips to max_grad_norm and returns the norm"
        )
