"""Functions that have a Triton kernel beside their PyTorch form."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from plait.device import fast_paths


class Kernel:
    """A call takes the Triton form on a GPU, unless its self-check has failed, and the `plain` form otherwise."""

    def __init__(self, plain: Callable[..., Any], module: str) -> None:
        self.plain, self.name, self._module = plain, plain.__name__, f"plait.triton_kernels.{module}"

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        return self.fast(*args) if args[0].is_cuda and fast_paths.is_on(self.name) else self.plain(*args)

    def fast(self, *args: Any) -> Any:
        """Triton is imported only here, since a CPU build of torch comes without it."""
        return getattr(import_module(self._module), self.name)(*args)


def with_triton(module: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Pairs a function with the one of the same name in that module of `plait.triton_kernels`."""
    return lambda plain: Kernel(plain, module)
