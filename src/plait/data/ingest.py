"""Streaming files through the readers and the tokenizer into a corpus."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from plait.data.cache import digest_of, digest_of_file
from plait.data.corpus import Corpus, CorpusWriter, Encoded
from plait.data.documents import IGNORED, Columns, Tokens
from plait.data.progress import Progress
from plait.data.readers import read_rows
from plait.data.rows import Place, RowError, Tally
from plait.data.settings import DataSettings
from plait.data.tokenizer import Encoder, Rendered
from plait.errors import PlaitError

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
    encoded = []
    for place, document in batch:
        if isinstance(document, Tokens):
            encoded.append(Encoded(*document, whole=False))
        else:
            ids, labels = next(tokenized)
            encoded.append(Encoded(np.array(ids, np.int64), labels, whole=labels is not None))
        _check_vocabulary(place, encoded[-1], vocab_size)
    return encoded


def _check_vocabulary(place: Place, document: Encoded, vocab_size: int) -> None:
    ids, labels, _ = document
    for name, values in (("token id", ids), ("label", ids[:0] if labels is None else labels[labels != IGNORED])):
        if len(values) and (values.min() < 0 or values.max() >= vocab_size):
            raise PlaitError(
                f"{place}: {name} {values[(values < 0) | (values >= vocab_size)][0]} is outside the model's vocabulary "
                f"of {vocab_size} (0 to {vocab_size - 1}); the data must be tokenized with this model's own tokenizer"
            )
