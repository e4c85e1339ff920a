"""The blocks' matmuls in 8 bits. Each operand is in two products, once each way round, and is cast once for both.

Every operand has one scale, found from its own largest element, so there is no state to save. Scales are powers of
two, so an element that does not underflow rounds alike whichever others share its micro-batch or its rank.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from plait.device import fast_paths
from plait.device.kernel import with_triton
from plait.layout.alignment import FP8_ALIGNMENT
from plait.ops.matmuls import Kept, Matmuls, matmul

SCALED_MM = "scaled_mm"
PRECISE, WIDE = torch.float8_e4m3fn, torch.float8_e5m2  # Gradients need the range more than the digits.


class Cast(NamedTuple):
    """A padded matrix in 8 bits, both ways round in memory."""

    codes: Tensor
    transposed: Tensor
    unit: Tensor  # What a code of 1 stands for.
    rows: int  # Before padding.

    @classmethod
    def of(cls, values: Tensor, dtype: torch.dtype) -> "Cast":
        codes, transposed, unit = cast(values, dtype, FP8_ALIGNMENT)
        return cls(codes, transposed, unit, len(values))

    @property
    def kept(self) -> Kept:
        return Kept(self.transposed, self.unit)


class Fp8Gradients(Matmuls):
    """The two backward products in 8 bits. It remembers each weight's cast, so it must not outlive the step."""

    def __init__(self) -> None:
        # A cast goes when its weight does. So ZeRO stage 3, whose weights come and go, casts at each use.
        self._weights = WeakTensorKeyDictionary()

    def prepare(self, gradient: Tensor) -> Cast:
        return Cast.of(gradient, WIDE)

    def input_gradient(self, gradient: Cast, weight: Tensor) -> Tensor:
        right = self._cast(weight)
        product = _product(gradient.codes, right.transposed, gradient.unit, right.unit)
        return product[: gradient.rows, : weight.shape[1]].contiguous()

    def add_weight_gradient(self, total: Tensor, gradient: Cast, x: Kept) -> None:
        transposed, unit = Cast.of(x.values, PRECISE).kept if x.unit is None else x
        assert unit is not None
        total += _product(gradient.transposed, transposed, gradient.unit, unit)[: len(total), : total.shape[1]]

    def _cast(self, weight: Tensor) -> Cast:
        if weight not in self._weights:
            self._weights[weight] = Cast.of(weight, PRECISE)
        return self._weights[weight]


class Fp8Matmuls(Fp8Gradients):
    """The forward product too."""

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Kept]:
        left, right = Cast.of(x, PRECISE), self._cast(weight)
        product = _product(left.codes, right.codes, left.unit, right.unit, fast=True)
        return product[: len(x), : len(weight)].contiguous(), left.kept


@with_triton("fp8")
def cast(values: Tensor, dtype: torch.dtype, multiple: int) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of a `Cast`, with both sizes padded to a `multiple`.

    The unit is not finite if any value is not, and then neither is the product: the step is skipped as in bf16.
    """
    rows, columns = (-size % multiple for size in values.shape)
    wide = F.pad(values.float(), (0, columns, 0, rows))
    unit = (wide.abs().amax() / torch.finfo(dtype).max).log2().ceil().clamp_min(-60).exp2()
    codes = (wide * unit.reciprocal()).to(dtype).contiguous()
    return codes, codes.view(torch.uint8).T.contiguous().view(dtype), unit


def scaled_product(left: Tensor, right: Tensor, left_unit: Tensor, right_unit: Tensor, fast: bool = False) -> Tensor:
    """`left @ right.T`, the one order in memory that the tensor cores take. A `fast` sum keeps fewer digits."""
    return torch._scaled_mm(left, right.T, left_unit, right_unit, out_dtype=torch.bfloat16, use_fast_accum=fast)


def plain_product(left: Tensor, right: Tensor, left_unit: Tensor, right_unit: Tensor, fast: bool = False) -> Tensor:
    """The same with no 8-bit matmul. bf16 holds every code exactly, and the units are powers of two."""
    wide = torch.float32 if left.is_cpu else torch.bfloat16
    return matmul(left.to(wide), right.to(wide).T).mul_(left_unit * right_unit).bfloat16()


def _product(left: Tensor, right: Tensor, left_unit: Tensor, right_unit: Tensor, fast: bool = False) -> Tensor:
    multiply = scaled_product if not left.is_cpu and fast_paths.is_on(SCALED_MM) else plain_product
    return multiply(left, right, left_unit, right_unit, fast)
