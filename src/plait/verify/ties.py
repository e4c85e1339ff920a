"""Finds the tokens for which a router's choice of experts is nearly a tie.

Rounding settles such a choice, so two right programs may send the token to different experts, and their gradients then
differ widely. A check of thousands of tokens in many layers would often meet one, so it draws those tokens again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Places = dict[tuple[int, ...], int]  # For a document's tokens, the place of the first that nearly ties.
_MARGIN = 4e-6  # Of a token's best score. That is some tens of roundings in fp32.


class NearTies(Exception):
    def __init__(self, places: Places) -> None:
        self.places = places


class WatchedRouting(TorchFunctionMode):
    """Sees each `topk` that has a row for every token, while a model runs these documents, padded on the right."""

    def __init__(self, documents: Sequence[Tensor]) -> None:
        super().__init__()
        self._documents = documents
        self._is_close = torch.zeros(len(documents), max(map(len, documents)), dtype=torch.bool)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.topk, Tensor.topk) and args and args[0].shape[:-1] == (self._is_close.numel(),):
            scores, chosen = args[0].detach(), result.indices.shape[1]
            if chosen < scores.shape[1]:
                best = scores.topk(chosen + 1).values
                self._is_close |= (best[:, -2] - best[:, -1] < _MARGIN * best[:, 0].abs()).view_as(self._is_close)
        return result

    def near_ties(self) -> Places:
        found = ((ids, row[: len(ids)].nonzero()) for ids, row in zip(self._documents, self._is_close, strict=True))
        return {tuple(ids.tolist()): int(places[0]) for ids, places in found if len(places)}
