"""The sizes that a GPU's fast kernels take."""

from plait.layout.degrees import Layout

FP8_ALIGNMENT = 16  # cuBLAS takes only such multiples. Other sizes are padded, at the cost of a copy.


def token_alignment(device: str, fp8: bool = False) -> int:
    """A matmul gets its tokens in multiples of this. A GPU has slower kernels for other counts, and none in fp8."""
    return FP8_ALIGNMENT if fp8 or device == "cuda" else 1


def token_multiple(layout: Layout, device: str, fp8: bool) -> int:
    """A micro-batch is padded to a multiple of this, so that the tp and sep ranks have equal, aligned shares."""
    return layout.tp * layout.sep * token_alignment(device, fp8)


def suits_flash(head_dim: int) -> bool:
    """Between 192 and 224 it has no backward pass on consumer cards."""
    return head_dim % 8 == 0 and (head_dim <= 192 or 224 < head_dim <= 256)
