"""What the softcaps of attention and of the head share."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """To within about 2e-7. The library's form is exact near zero too, but takes several times the instructions."""
    return 1 - 2 / (tl.exp(2 * x) + 1)
