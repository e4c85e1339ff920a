"""Relating tokens to the bytes of their text: which tokens cover a range of it, and whether any of it was lost."""

import json
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from plait.data.chat.marks import Interval

LOST_CHARACTERS = "warning: rows with characters that the tokenizer has no token for, and so loses"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_BETWEEN_WORDS = re.compile(r"\w (?=\w)")
_UNKNOWN = -(1 << 32)  # The size of the unknown token: any text that has one then counts as too short.
_STRIPPED_SPACE = 2  # The bytes allowed for a token that swallows the space beside it.


def by_offsets(offsets: list[Interval], intervals: list[Interval]) -> list[Interval]:
    """The tokens that cover each interval of characters. A token that straddles an edge counts as inside."""
    return [
        (bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0)))
        for start, end in intervals
    ]


def by_bytes(edges: Sequence[int], text: str, intervals: list[Interval]) -> list[Interval] | None:
    """Like `by_offsets` but far faster, from `TokenSizes.edges`. None if the tokenizer lost or changed bytes."""
    origin, size = edges[0], len(text)
    if not text.isascii():
        if not unicodedata.is_normalized("NFC", text):
            return None
        size = len(text.encode())
        intervals = [(len(text[:start].encode()), len(text[:end].encode())) for start, end in intervals]
    if edges[-1] - origin != size:
        return None
    return [(bisect_right(edges, origin + start) - 1, bisect_left(edges, origin + end)) for start, end in intervals]


class TokenSizes:
    """The bytes of text that each token stands for. They are exact for a byte-level tokenizer, else an estimate."""

    def __init__(self, backend: Any, overrides: Mapping[int, int] | None = None) -> None:
        self._backend, self._byte_level = backend, is_byte_level(backend)
        self._known = {token: len(it.content.encode()) for token, it in backend.get_added_tokens_decoder().items()}
        if unknown := getattr(backend.model, "unk_token", None):
            self._known[backend.token_to_id(unknown)] = 0
        self._known |= overrides or {}

    def edges(self, ids: np.ndarray) -> Sequence[int]:
        """The count of bytes before each token, and then after the last."""
        sizes = np.bincount(ids)
        present = sizes.nonzero()[0].tolist()
        self._known |= {token: self._size(token) for token in present if token not in self._known}
        sizes[present] = [self._known[token] for token in present]
        return np.concatenate(([0], sizes[ids].cumsum())).data  # Python indexes this faster than an array.

    def _size(self, token: int) -> int:
        spelling = self._backend.id_to_token(token) or ""
        if self._byte_level:
            return len(spelling)
        return 1 if _BYTE.fullmatch(spelling) else len(spelling.replace("▁", " ").encode())


class RoundTrip:
    """Finds texts that their tokens do not decode to. Decoding is slow, so only `suspects` are decoded."""

    def __init__(self, backend: Any) -> None:
        added = backend.get_added_tokens_decoder()
        sizes = {
            token: len(it.content.encode()) + _STRIPPED_SPACE * (it.lstrip + it.rstrip) for token, it in added.items()
        }
        # A Unigram model has no `unk_token`, so the usual name is tried.
        if (unknown := backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>")) is not None:
            sizes[unknown] = _UNKNOWN
        self._backend, self._sizes = backend, TokenSizes(backend, sizes)

    def suspects(self, texts: list[str], ids: np.ndarray, places: list[slice]) -> list[int]:
        """The indices of the texts whose tokens, `ids[place]`, stand for fewer bytes than the text has."""
        edges = self._sizes.edges(ids)
        return [
            number
            for number, (text, own) in enumerate(zip(texts, places, strict=True))
            if edges[own.stop] - edges[own.start] < (len(text) if text.isascii() else len(text.encode()))
        ]

    def loses_characters(self, text: str, ids: list[int]) -> bool:
        """What the tokenizer changes by design, such as spacing, case and the form of an accent, is no loss."""
        return _bare(self._backend.decode(ids, skip_special_tokens=False)) != _bare(text)

    def joins_words(self, text: str, ids: list[int]) -> bool:
        return len(_BETWEEN_WORDS.findall(text)) > 1 and not _BETWEEN_WORDS.search(self._backend.decode(ids, False))


def _bare(text: str) -> str:
    return "".join(unicodedata.normalize("NFKD", text).casefold().split())


def is_byte_level(backend: Any) -> bool:
    """Whether each character of a token stands for a byte of the text, to which the tokenizer adds nothing."""
    normalizers, splitters = _steps(backend.normalizer, "normalizers"), _steps(backend.pre_tokenizer, "pretokenizers")
    rewriters = [step for step in splitters if step["type"] not in ("Split", "Digits", "Punctuation")]
    model = backend.model
    return (
        all(step["type"] == "NFC" for step in normalizers)
        and [(step["type"], step.get("add_prefix_space")) for step in rewriters] == [("ByteLevel", False)]
        and type(model).__name__ == "BPE"
        and not (model.continuing_subword_prefix or model.end_of_word_suffix or model.byte_fallback)
    )


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return list(state.get(key, [state]))
