"""In every forward pass, transformers asks the device whether a row packs several documents. The host would wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils


@torch.no_grad()
def never_packs(model: Any, ids: Tensor) -> bool:
    """Our rows hold one document each. But RoBERTa's kin skip the padding's positions, which looks like packing."""
    find, answers = masking_utils.find_packed_sequence_indices, []

    def record(positions: Tensor) -> Tensor | None:
        answers.append(find(positions))
        return answers[-1]

    ids, padding = ids.clone(), getattr(model.config.get_text_config(), "pad_token_id", None)
    ids[:, 2] = (padding or 0) % len(model.get_input_embeddings().weight)
    with answering(record):
        model(input_ids=ids, use_cache=False)
    return all(answer is None for answer in answers)


@contextmanager
def answering(answer: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """`answer` takes the positions, and gives each token's document, or None if no row has two."""
    find, masking_utils.find_packed_sequence_indices = masking_utils.find_packed_sequence_indices, answer
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = find
