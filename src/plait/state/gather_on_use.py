"""ZeRO stage 3 for an `nn.Module`: its parameters hold no values, and each torch call on one gathers them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from plait.state.guards import DESCRIBING
from plait.state.reducer import Weight
from plait.state.stage3 import Stage3Reducer

Saved = Callable[[], Tensor]


class GatherOnUse:
    """Each parameter joins a subclass that sees every torch call on it, and hands the call its gathered values.

    Module hooks would miss a parent that uses its child's weight.
    """

    def __init__(self, weights: Mapping[nn.Parameter, Weight], reducer: Stage3Reducer) -> None:
        self._weights, self._reducer, self._class = weights, reducer, _subclass(self._call)
        for parameter in weights:
            parameter.__class__ = self._class

    def saving_no_weights(self) -> AbstractContextManager[None]:
        """Run forward passes within this. Autograd would otherwise keep every layer's weights for the backward pass."""
        return torch.autograd.graph.saved_tensors_hooks(self._save, lambda saved: saved())

    def _call(self, function: Any, arguments: Any, options: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function not in DESCRIBING and function.__name__ != "__set__":
                arguments, options = tree_map_only(self._class, self._with_values, (arguments, options))
            return function(*arguments, **options)

    def _with_values(self, parameter: nn.Parameter) -> Tensor:
        """A view of the gathered values, whose gradient goes to the parameter."""
        empty, parameter.data = parameter.data, self._weights[parameter].value
        try:
            return parameter.view_as(parameter)
        finally:
            parameter.data = empty

    def _save(self, tensor: Tensor) -> Saved:
        if type(tensor) is self._class:  # A custom autograd function is given the parameter itself.
            weight = self._weights[tensor]
            return lambda: weight.value
        if unit := self._reducer.unit_behind(tensor):
            dtype, place = tensor.dtype, (tensor.shape, tensor.stride(), tensor.storage_offset())
            return lambda: self._reducer.gathered(unit).view(dtype).as_strided(*place)
        return tensor.detach().detach  # Keeping an output itself would make a cycle through its own graph.


def _subclass(call: Callable[[Any, Any, Any], Any]) -> type[nn.Parameter]:
    class ShardedParameter(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(function, args, kwargs or {})

    return ShardedParameter
