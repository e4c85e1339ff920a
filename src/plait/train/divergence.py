"""The error of a run that has diverged names the way back."""

from collections.abc import Iterator
from contextlib import contextmanager

from plait.errors import PlaitError
from plait.optim.loss_scale import MOST_SKIPS_IN_A_ROW
from plait.train.core import Core


@contextmanager
def explaining_divergence(core: Core) -> Iterator[None]:
    try:
        yield
    except PlaitError as error:
        if core.vault is None or core.loss_scale.skips_in_a_row < MOST_SKIPS_IN_A_ROW:
            raise
        raise PlaitError(f"{error} {core.vault.way_back()}") from None
