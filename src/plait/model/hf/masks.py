"""Skipping two tests that transformers makes of each batch, for padding and for packing. Both make the host wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils


def skip_padding_warning(model: Any) -> None:
    """It looks for padding that has no mask. Ours is on the right, where it needs none."""
    for module in model.modules():
        if hasattr(module, "warn_if_padding_and_no_attention_mask"):
            module.warn_if_padding_and_no_attention_mask = lambda *_: None


@torch.no_grad()
def never_packs(model: Any, ids: Tensor) -> bool:
    """Whether transformers always finds one document to a row, and so need not look.

    Our rows do hold one. But RoBERTa and its like do not number padding tokens, and that gap looks like packing.
    """
    find, answers = masking_utils.find_packed_sequence_indices, []

    def record(positions: Tensor) -> Tensor | None:
        answers.append(find(positions))
        return answers[-1]

    ids, padding = ids.clone(), getattr(model.config.get_text_config(), "pad_token_id", None)
    ids[:, 2] = (padding or 0) % len(model.get_input_embeddings().weight)
    with replacing_packing_test(record):
        model(input_ids=ids, use_cache=False)
    return all(answer is None for answer in answers)


@contextmanager
def replacing_packing_test(test: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """`test` takes the positions, and gives each token's document, or None if no row has two."""
    find, masking_utils.find_packed_sequence_indices = masking_utils.find_packed_sequence_indices, test
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = find
