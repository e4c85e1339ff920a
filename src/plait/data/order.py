"""Orders that are computed one position at a time, so that they need little memory and no state."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from itertools import accumulate

from xxhash import xxh3_64_intdigest

_ROUNDS = 6


class Permutation:
    """A random order of `range(size)`, the same for the same key on every machine and version of numpy.

    A Feistel network permutes the next power of four; applying it again until the result is in range permutes `size`.
    """

    def __init__(self, size: int, *key: int | str) -> None:
        self._size = size
        self._half_bits = max(3, ((size - 1).bit_length() + 1) // 2)
        self._mask = (1 << self._half_bits) - 1
        self._rounds = [self._round(xxh3_64_intdigest(repr(key).encode(), seed)) for seed in range(_ROUNDS)]

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        while True:
            left, right = index >> self._half_bits, index & self._mask
            for scramble in self._rounds:
                left, right = right, left ^ scramble(right)
            index = left << self._half_bits | right
            if index < self._size:
                return index

    def _round(self, key: int) -> Callable[[int], int]:
        return cache(lambda half: xxh3_64_intdigest(half.to_bytes(4), key) & self._mask)  # There are only √size halves.


class Mixture:
    """Interleaves sources so that any stretch of samples is close to the proportions of their weights."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        from_here_on = list(accumulate(reversed(exact)))[::-1]
        self._shares = [weight / rest for weight, rest in zip(exact, from_here_on, strict=True)]

    def __getitem__(self, turn: int) -> tuple[int, int]:
        """The source of a sample, and the sample's index in it.

        Each source takes its share of what earlier ones left.
        """
        for source, share in enumerate(self._shares[:-1]):
            taken = -(-turn * share // 1)
            if (turn + 1) * share > taken:
                return source, taken
            turn -= taken
        return len(self._shares) - 1, turn
