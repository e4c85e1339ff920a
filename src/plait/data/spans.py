"""Which tokens cover some ranges of a text's characters. A token that straddles an edge counts as within."""

import json
import unicodedata
from bisect import bisect_left, bisect_right
from operator import itemgetter
from typing import Any

import numpy as np

from plait.data.chat import Span


def by_offsets(offsets: list[Span], spans: list[Span]) -> list[Span]:
    return [
        (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))
        for start, end in spans
    ]


def by_sizes(sizes: np.ndarray, text: str, spans: list[Span]) -> list[Span] | None:
    """The same from each token's count of bytes, which spares the tokenizer its offsets. None if bytes were lost."""
    ends = sizes.cumsum()
    if not len(ends) or ends[-1] != len(text.encode()) or not unicodedata.is_normalized("NFC", text):
        return None
    edges = [at for span in spans for at in span]
    if not text.isascii():
        edges = [len(text[:at].encode()) for at in edges]
    edges[::2] = [start + 1 for start in edges[::2]]
    found = ends.searchsorted(edges).tolist()
    return [(first, last + 1) for first, last in zip(found[::2], found[1::2], strict=True)]


def token_sizes(backend: Any) -> np.ndarray | None:
    """The bytes of text that each id stands for, if the tokenizer is a byte-level one that adds nothing to a text."""
    normalizers, splitters = _steps(backend.normalizer, "normalizers"), _steps(backend.pre_tokenizer, "pretokenizers")
    rewriters = [step for step in splitters if step["type"] not in ("Split", "Digits", "Punctuation")]
    model = backend.model
    if (
        any(step["type"] != "NFC" for step in normalizers)
        or [(step["type"], step.get("add_prefix_space")) for step in rewriters] != [("ByteLevel", False)]
        or type(model).__name__ != "BPE"
        or model.continuing_subword_prefix
        or model.end_of_word_suffix
        or model.byte_fallback
    ):
        return None
    vocabulary = backend.get_vocab()
    sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
    sizes[list(vocabulary.values())] = list(map(len, vocabulary))  # A character there stands for a byte.
    for token_id, token in backend.get_added_tokens_decoder().items():
        sizes[token_id] = len(token.content.encode())
    if model.unk_token in vocabulary:
        sizes[vocabulary[model.unk_token]] = 0
    return sizes


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return list(state.get(key, [state]))
