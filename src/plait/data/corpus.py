"""A corpus: the tokens of some files, as flat arrays on disk that do not depend on the sequence length."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from plait.data.cache import mapped
from plait.data.documents import IGNORED, Tokens

TOKEN = np.dtype("<i4")
# A run of tokens: where its ids start, where its labels start, and its length.
TOKEN_RUN = np.dtype(("<i8", 3))
# A document: a run of tokens, and then whether it must not be split.
DOCUMENT = np.dtype(("<i8", 4))
OWN_LABELS = -1  # Stands for the start of the labels when they equal the ids, as in plain text, and are not stored.
# No other label has its top bit set, so counting these bytes counts exactly the ignored labels.
_IGNORED_BYTES = np.array(IGNORED, TOKEN).tobytes()

TokenRun = tuple[int, int, int]
CountTargets = Callable[[TokenRun], int]


def flattened(documents: list[Tokens], dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """All the ids, and all the labels that need storing."""
    nothing = np.empty(0, dtype)
    ids = [document.input_ids for document in documents]
    labels = [document.labels for document in documents if document.labels is not None]
    return np.concatenate([nothing, *ids], dtype=dtype), np.concatenate([nothing, *labels], dtype=dtype)


class TokenizedBatch(NamedTuple):
    """Some documents, ready to be stored."""

    ids: bytes
    labels: bytes
    table: bytes  # Each one's length, whether it has labels, and whether it must stay whole.
    notices: Sequence[tuple[int, str]] = ()  # A row's index in the block, and what the user should hear of that row.
    stop_tokens: Sequence[int] = ()  # The tokens that end the assistant's turns, if any row is a chat.

    @classmethod
    def of(cls, documents: list[Tokens]) -> Self:
        table = np.array([(len(ids), labels is not None, whole) for ids, labels, whole in documents], DOCUMENT.base)
        ids, labels = flattened(documents, TOKEN)
        return cls(ids.tobytes(), labels.tobytes(), table.tobytes())

    def table_columns(self) -> np.ndarray:
        return np.frombuffer(self.table, DOCUMENT.base).reshape(-1, 3).T

    def empty_rows(self) -> np.ndarray:
        return np.flatnonzero(self.table_columns()[0] == 0)


class Corpus:
    FILES = ("ids.bin", "labels.bin", "documents.bin")

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ids, self._labels, self.documents = (
            mapped(folder / name, dtype) for name, dtype in zip(self.FILES, (TOKEN, TOKEN, DOCUMENT), strict=True)
        )

    @property
    def token_count(self) -> int:
        return len(self._ids)

    def read(self, run: TokenRun) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the labels of a run of tokens."""
        ids_at, labels_at, length = run
        ids = self._ids[ids_at : ids_at + length]
        return ids, ids if labels_at == OWN_LABELS else self._labels[labels_at : labels_at + length]

    @contextmanager
    def target_counter(self) -> Iterator[CountTargets]:
        """Yields a function that counts a run's targets. It reads the file, as the mapping would stay resident."""

        def count_targets(run: TokenRun) -> int:
            _, labels_at, length = run
            predicted = max(length - 1, 0)  # Nothing predicts a run's first token.
            if labels_at == OWN_LABELS:
                return predicted
            labels = os.pread(file.fileno(), predicted * TOKEN.itemsize, (labels_at + 1) * TOKEN.itemsize)
            return predicted - labels.count(_IGNORED_BYTES)

        with (self._folder / "labels.bin").open("rb") as file:
            yield count_targets

    def __iter__(self) -> Iterator[tuple[TokenRun, bool]]:
        """Each document in the files' order, and whether it must stay whole."""
        for start in range(0, len(self.documents), 4096):
            for ids_at, labels_at, length, whole in self.documents[start : start + 4096].tolist():
                yield (ids_at, labels_at, length), bool(whole)

    def filled_documents(self) -> Iterator[TokenRun]:
        """The documents that are not empty. Empty ones are stored so that document i is row i."""
        return (document for document, _ in self if document[2])


class CorpusWriter(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._id_count = self._label_count = 0

    def __enter__(self) -> Self:
        files = (self.enter_context((self._folder / name).open("wb", buffering=1 << 20)) for name in Corpus.FILES)
        self._ids, self._labels, self._documents = files
        return self

    def append(self, tokenized: TokenizedBatch) -> None:
        lengths, labelled, whole = tokenized.table_columns()
        ids_at = self._id_count + lengths.cumsum() - lengths
        labels_at = np.where(labelled, self._label_count + (lengths * labelled).cumsum() - lengths, OWN_LABELS)
        self._id_count += len(tokenized.ids) // TOKEN.itemsize
        self._label_count += len(tokenized.labels) // TOKEN.itemsize
        self._ids.write(tokenized.ids)
        self._labels.write(tokenized.labels)
        self._documents.write(np.stack((ids_at, labels_at, lengths, whole), 1, dtype=DOCUMENT.base).tobytes())
