"""The shapes at which one rank calls the GPU's fast paths. Parts list them, and the self-checks try them."""

from itertools import chain
from typing import NamedTuple

from plait.device.kernel import Kernel
from plait.ops.grouped import Glu


class LinearShape(NamedTuple):
    tokens: int
    outputs: int
    inputs: int


class LogitShape(NamedTuple):
    head: LinearShape  # With as many tokens as have their logits at once.
    scale: float = 1
    softcap: float | None = None


class NormShape(NamedTuple):
    tokens: int
    width: int
    eps: float
    offset: float = 0


class HeadShape(NamedTuple):
    """Of fused queries, keys and values."""

    tokens: int
    queries: int
    keys: int
    dim: int
    kv_copies: int = 2  # The keys and the values, or one tensor for both.


class RotaryShape(NamedTuple):
    heads: HeadShape
    turned: int  # Of each head's features.
    interleaved: bool = False


class BlockwiseShape(NamedTuple):
    heads: HeadShape
    reach: int  # The most tokens that a token sees.
    softcap: float | None


class ExpertShape(NamedTuple):
    tokens: int  # That reach this rank's experts. Under ep each is one row, and so has one choice.
    choices: int
    top_k: int
    experts: int
    hidden: int
    inner: int
    bias: bool
    glu: Glu


class DeltaShape(NamedTuple):
    """Of a gated delta rule. Each of its key heads serves equally many of its value heads."""

    keys: int
    values: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float

    @property
    def columns(self) -> list[int]:
        """The widths of its input's sections: queries, keys, values, the output's gate, b and a."""
        return [self.keys * self.key_dim] * 2 + [self.values * self.value_dim] * 2 + [self.values] * 2

    @property
    def channels(self) -> int:
        """The convolution is of the first three."""
        return sum(self.columns[:3])


class DropoutShape(NamedTuple):
    tokens: int
    width: int
    rate: float


class Widths(NamedTuple):
    linears: tuple[LinearShape, ...] = ()
    logits: tuple[LogitShape, ...] = ()
    norms: tuple[NormShape, ...] = ()
    head_norms: tuple[tuple[HeadShape, float, float], ...] = ()  # With eps and the offset.
    glus: tuple[tuple[Kernel, int, int], ...] = ()  # With the tokens, and the width of the result.
    rotations: tuple[RotaryShape, ...] = ()
    attentions: tuple[tuple[HeadShape, int | None], ...] = ()  # With the window, if it is shorter than a sequence.
    blockwise: tuple[BlockwiseShape, ...] = ()
    experts: tuple[ExpertShape, ...] = ()
    deltas: tuple[DeltaShape, ...] = ()
    dropouts: tuple[DropoutShape, ...] = ()

    @classmethod
    def union(cls, *widths: "Widths") -> "Widths":
        return cls._make(tuple(dict.fromkeys(chain(*shapes))) for shapes in zip(*widths, strict=True))
