"""Checking that a text's tokens still hold the text."""

import re
import unicodedata
from typing import Any

import numpy as np

from plait.data.spans import is_byte_level

LOST_CHARACTERS = "warning: rows with characters that the tokenizer has no token for, and so loses"
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_BETWEEN_WORDS = re.compile(r"\w (?=\w)")
_UNKNOWN = -(1 << 32)  # Outweighs any text.
_STRIPPED_SPACE = 2  # As much as a token that swallows the space beside it is let off.


def joins_words(backend: Any, text: str, ids: list[int]) -> bool:
    return len(_BETWEEN_WORDS.findall(text)) > 1 and not _BETWEEN_WORDS.search(backend.decode(ids, False))


class RoundTrip:
    """Decoding costs too much to do for every text, so it is kept for those whose tokens spell too few bytes."""

    def __init__(self, backend: Any) -> None:
        self._backend, self._byte_level = backend, is_byte_level(backend)
        added = backend.get_added_tokens_decoder()
        self._sizes = {
            token: len(it.content.encode()) + _STRIPPED_SPACE * (it.lstrip + it.rstrip) for token, it in added.items()
        }
        # A Unigram model does not tell its unknown token.
        if (unknown := backend.token_to_id(getattr(backend.model, "unk_token", None) or "<unk>")) is not None:
            self._sizes[unknown] = _UNKNOWN

    def suspects(self, texts: list[str], ids: np.ndarray, extents: list[slice]) -> list[int]:
        """The numbers of the texts that may have lost something. Each has an extent of `ids`."""
        sizes = np.bincount(ids)
        present = sizes.nonzero()[0].tolist()
        self._sizes |= {token: self._size(token) for token in present if token not in self._sizes}
        sizes[present] = [self._sizes[token] for token in present]
        edges = np.concatenate(([0], sizes[ids].cumsum())).data
        return [
            number
            for number, (text, own) in enumerate(zip(texts, extents, strict=True))
            if edges[own.stop] - edges[own.start] < (len(text) if text.isascii() else len(text.encode()))
        ]

    def _size(self, token: int) -> int:
        spelling = self._backend.id_to_token(token) or ""
        if self._byte_level:
            return len(spelling)
        return 1 if _BYTE.fullmatch(spelling) else len(spelling.replace("▁", " ").encode())

    def loses_characters(self, text: str, ids: list[int]) -> bool:
        """What the tokenizer changes by design, such as spacing, case and the form of an accent, is no loss."""
        written = self._backend.decode(ids, skip_special_tokens=False)
        return _bare(written) != _bare(text)


def _bare(text: str) -> str:
    return "".join(unicodedata.normalize("NFKD", text).casefold().split())
