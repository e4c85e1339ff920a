"""Streaming files through the readers and the tokenizer into a corpus."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from plait.data.cache import digest_of, digest_of_file
from plait.data.corpus import Corpus, CorpusWriter, Encoded, flattened
from plait.data.documents import IGNORED, Columns, Tokens
from plait.data.progress import Progress
from plait.data.readers import read_rows
from plait.data.rows import Place, RowError, Tally
from plait.data.settings import DataSettings
from plait.data.tokenizer import Encoder, Rendered

_BATCH_CHARACTERS_PER_CORE = 1 << 17
_BATCHES_IN_FLIGHT = 3  # The tokenizer works on one while Python reads the next and stores the last.

Batch = list[tuple[Place, Rendered | Tokens]]


def ingest(
    files: list[Path], settings: DataSettings, encoder: Encoder, vocab_size: int, folder: Path
) -> dict[str, Any]:
    """Write the corpus of `files` in `folder`, and return its digest and what the user should hear of it."""
    tally = Tally()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pending: deque[Future[list[Encoded]]] = deque()
    with (
        Progress("tokenizing", sum(path.stat().st_size for path in files)) as progress,
        CorpusWriter(folder) as writer,
        ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as threads,
    ):
        for batch in _batches(_documents(files, settings, encoder, tally, progress), cores):
            pending.append(threads.submit(_encode, batch, encoder, vocab_size))
            if len(pending) == _BATCHES_IN_FLIGHT:
                writer.append(pending.popleft().result())
        for future in pending:
            writer.append(future.result())
    return {
        "digest": digest_of([digest_of_file(folder / name) for name in Corpus.FILES]),
        "tally": tally.to_json(files),
    }


def _documents(
    files: list[Path], settings: DataSettings, encoder: Encoder, tally: Tally, progress: Progress
) -> Iterator[tuple[Place, Rendered | Tokens]]:
    columns = Columns(settings.column)
    for path in files:
        with progress.open(path) as file:
            for place, row in read_rows(file, path, columns, settings.text_unit, tally):
                try:
                    document = columns.document(row)
                    if document is None:
                        tally.add("empty rows, which train nothing", place)
                        document = Tokens(np.empty(0, np.int64))
                    yield place, document if isinstance(document, Tokens) else encoder.render(document)
                except RowError as error:
                    raise place.error(error) from None


def _batches(documents: Iterable[tuple[Place, Rendered | Tokens]], cores: int) -> Iterator[Batch]:
    batch: Batch = []
    size = 0
    for place, document in documents:
        batch.append((place, document))
        size += 16 + len(document.input_ids if isinstance(document, Tokens) else document.text)
        if size >= cores * _BATCH_CHARACTERS_PER_CORE and len(batch) >= cores:  # One core takes a whole document.
            yield batch
            batch, size = [], 0
    yield batch


def _encode(batch: Batch, encoder: Encoder, vocab_size: int) -> list[Encoded]:
    tokenized = iter(encoder.encode([document for _, document in batch if isinstance(document, Rendered)]))
    encoded = [Encoded(*row, whole=False) if isinstance(row, Tokens) else next(tokenized) for _, row in batch]
    if _outside_vocabulary(encoded, vocab_size):  # One look at a whole batch costs far less than one at each row.
        for (place, _), document in zip(batch, encoded, strict=True):
            if stray := _outside_vocabulary([document], vocab_size):
                raise place.error(
                    f"{stray} is outside the model's vocabulary of {vocab_size} (0 to {vocab_size - 1}); "
                    "the data must be tokenized with this model's own tokenizer"
                )
    return encoded


def _outside_vocabulary(documents: list[Encoded], vocab_size: int) -> str | None:
    ids, labels = flattened(documents, np.int64)
    for name, values in (("token id", ids), ("label", labels[labels != IGNORED])):
        if len(outside := values[(values < 0) | (values >= vocab_size)]):
            return f"{name} {outside[0]}"
    return None
