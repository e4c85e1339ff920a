"""Runs a PyTorch function as compiled kernels on a GPU, and decides how often it is compiled."""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import compat
from plait.device import fast_paths
from plait.errors import first_line

_MOST_WARM_UP_ELEMENTS = 1 << 26  # Of one argument. That is enough to fill any card, and takes little of its memory.


class Layout(NamedTuple):
    """All that a compiled variant assumes of a tensor."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int | None, ...]  # None where any size will do.
    row_stride: int | None  # Only if there are gaps between the rows.


class Fused:
    """A function in two forms: `plain`, as it is written, and `compiled`. A call takes whichever suits.

    It is compiled once for each *variant*: the layouts of its tensors, and the values of its other arguments.

    `dynamic` gives the dimensions whose size may vary within a variant, each with the size to tune for. By default
    that is the rows. They vary in every tensor but those named in `static`. A function that works `in_place`
    overwrites its first argument.
    """

    def __init__(
        self,
        plain: Callable[..., Any],
        dynamic: dict[int, int] | None = None,
        static: tuple[str, ...] = (),
        in_place: bool = False,
    ) -> None:
        self.plain, self.name = plain, plain.__name__
        self._dynamic, self._in_place = dynamic or {0: 8192}, in_place
        self._is_static = [name in static for name in inspect.signature(plain).parameters]
        self._variants: dict[tuple[object, ...], Callable[..., Any]] = {}

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Any) -> Any:
        # Compiled kernels are chosen by timing, so deterministic runs do without.
        if not args[0].is_cuda or not fast_paths.is_on(self.name) or torch.are_deterministic_algorithms_enabled():
            return self.plain(*args)
        if any(args[0].shape[dim] < 2 for dim in self._dynamic):  # torch would compile again for sizes 0 and 1.
            return self.plain(*args)
        try:
            return self.compiled(*args)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            cause = first_line(getattr(error, "inner_exception", error))
            warnings.warn(f"running slower, plain kernels; compiling needs Triton and gcc ({cause})", stacklevel=1)
            fast_paths.turn_off(self.name)
            return self.plain(*args)

    def compiled(self, *args: Any) -> Any:
        """Raises if the function cannot be compiled or run."""
        given = [_regular(arg) if isinstance(arg, Tensor) else arg for arg in args]
        variant = self.variant(*given)
        with torch.no_grad():  # The grad mode is one more cause to compile again.
            if variant not in self._variants:
                self._variants[variant] = self._compile(variant)
            result = self._variants[variant](*self._marked(given))
            if self._in_place and not _has_dense_rows(args[0]):
                args[0].copy_(given[0])
        return result

    def variant(self, *args: Any) -> tuple[object, ...]:
        """Calls for which this is equal share their compiled code."""
        return tuple(
            _layout(arg, {} if is_static else self._dynamic) if isinstance(arg, Tensor) else arg
            for arg, is_static in zip(args, self._is_static, strict=True)
        )

    def _compile(self, variant: tuple[object, ...]) -> Callable[..., Any]:
        plain, row_strides = self.plain, [arg.row_stride if isinstance(arg, Layout) else None for arg in variant]

        def traced(*args: Any) -> Any:
            # Left alone, torch takes the stride of a slice as unknown, and so loads its elements one at a time.
            for arg, row_stride in zip(args, row_strides, strict=True):
                if row_stride is not None:
                    torch._check(arg.stride(0) == row_stride)
            return plain(*args)

        # torch keeps compiled code by code object, and only a few for each, so every variant gets a copy.
        traced.__code__ = traced.__code__.replace(co_name=f"{self.name}_{len(self._variants)}")
        traced.__name__ = self.name
        function = torch.compile(traced, fullgraph=True, dynamic=False, options=compat.kernel_options())
        # The first call's sizes settle how sums are split and which block sizes win. So the first call is a warm-up
        # of a set size, and a run that starts on a short micro-batch gets the same code as any other.
        sizes = dict(self._dynamic)
        row = max(math.prod(_filled(arg.shape, sizes)[1:]) for arg in variant if isinstance(arg, Layout))
        sizes[0] = max(2, min(sizes[0], _MOST_WARM_UP_ELEMENTS // row))
        function(*self._marked([_zeros(arg, sizes) if isinstance(arg, Layout) else arg for arg in variant]))
        return function

    def _marked(self, args: list[Any]) -> list[Any]:
        """Every call's are marked. Else sizes past a limit, such as 2^31 elements, would each compile anew."""
        for arg, is_static in zip(args, self._is_static, strict=True):
            if isinstance(arg, Tensor) and not is_static:
                torch._dynamo.mark_dynamic(arg, list(self._dynamic))
        return args


def _has_dense_rows(tensor: Tensor) -> bool:
    """Whether it is contiguous, or a slice of a contiguous tensor's columns."""
    return tensor.is_contiguous() or (tensor[0].is_contiguous() and tensor.stride(0) > tensor[0].numel())


def _regular(tensor: Tensor) -> Tensor:
    """The same values, free of what would make torch compile again though the layout is the same."""
    if not _has_dense_rows(tensor):  # Such strides, as of a transposed gradient, may change with the number of rows.
        tensor = tensor.contiguous()
    if 1 in tensor.shape[1:]:  # The stride of a dimension of size 1 means nothing, but torch compares it.
        tensor = tensor.as_strided(tensor.shape, _strides(tensor.shape, _layout(tensor, {}).row_stride))
    return tensor.detach()


def _layout(tensor: Tensor, dynamic: dict[int, int]) -> Layout:
    shape = tuple(None if dim in dynamic else size for dim, size in enumerate(tensor.shape))
    has_gaps = not tensor.is_contiguous() and _has_dense_rows(tensor)
    return Layout(tensor.dtype, tensor.device, shape, tensor.stride(0) if has_gaps else None)


def _filled(shape: tuple[int | None, ...], sizes: dict[int, int]) -> list[int]:
    return [sizes[dim] if size is None else size for dim, size in enumerate(shape)]


def _strides(shape: list[int] | torch.Size, row_stride: int | None) -> list[int]:
    dense = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    return dense if row_stride is None else [row_stride, *dense[1:]]


def _zeros(layout: Layout, sizes: dict[int, int]) -> Tensor:
    shape = _filled(layout.shape, sizes)
    tensor = torch.empty_strided(shape, _strides(shape, layout.row_stride), dtype=layout.dtype, device=layout.device)
    return tensor.zero_()
