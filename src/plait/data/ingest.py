"""Streaming files through the readers and the tokenizer into a corpus."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from plait.data.cache import digest_of, digest_of_file
from plait.data.convert import BatchError, Converted, Converter
from plait.data.corpus import Corpus, CorpusWriter
from plait.data.progress import Progress
from plait.data.readers import read_rows
from plait.data.rows import Row, Tally
from plait.data.workers import Workers
from plait.errors import PlaitError

_BATCH_CHARACTERS_PER_CORE = 1 << 17
_THREADS = 3  # With no workers: the tokenizer has one batch in hand and one waiting while Python renders a third.
_BYTES_PER_WORKER = 1 << 22  # About as long to convert as a worker takes to start.
_FEWEST_WORKERS = 4  # One process keeps fewer cores than this busy.
_MOST_WORKERS = 64  # One reader can feed no more.


def ingest(files: list[Path], converter: Converter, folder: Path) -> dict[str, Any]:
    """Write the corpus of `files` in `folder`, and return its digest and what the user should hear of it."""
    tally, size, cores = Tally(), sum(path.stat().st_size for path in files), _count_cores()
    workers = min(cores, size // _BYTES_PER_WORKER, _MOST_WORKERS)
    workers = workers if workers >= _FEWEST_WORKERS else 0
    cores_each, at_once = (-(-cores // workers), workers) if workers else (cores, _THREADS)
    with (
        Progress("tokenizing", size) as progress,
        CorpusWriter(folder) as writer,
        Workers(converter, workers, cores_each) if workers else nullcontext(converter) as convert,
        closing(_in_order(convert, _batches(_rows(files, converter, tally, progress), cores_each), at_once)) as results,
    ):
        for batch, (block, empty) in results:
            writer.append(block)
            for index in empty:
                tally.add("empty rows, which train nothing", batch[index][0])
    return {
        "digest": digest_of([digest_of_file(folder / name) for name in Corpus.FILES]),
        "tally": tally.to_json(files),
    }


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _rows(files: list[Path], converter: Converter, tally: Tally, progress: Progress) -> Iterator[Row]:
    for path in files:
        with progress.open(path) as file:
            yield from read_rows(file, path, converter.columns, converter.text_unit, tally)


def _batches(rows: Iterable[Row], cores: int) -> Iterator[tuple[list[Row], PlaitError | None]]:
    """The last comes with the error that ended the reading, if any, which has to wait for the rows before it."""
    batch: list[Row] = []
    size = 0
    try:
        for place, row in rows:
            batch.append((place, row))
            size += 16 + len(row if isinstance(row, str | bytes) else repr(row))
            if size >= cores * _BATCH_CHARACTERS_PER_CORE and len(batch) >= cores:  # One core takes a whole document.
                yield batch, None
                batch, size = [], 0
    except PlaitError as error:
        yield batch, error
    else:
        yield batch, None


def _in_order(
    convert: Callable[[list[Any]], Converted], batches: Iterable[tuple[list[Row], PlaitError | None]], at_once: int
) -> Generator[tuple[list[Row], Converted], None, None]:
    """The results, and so the first fault, are those of one batch after another."""

    def work(batch: list[Row], error: PlaitError | None) -> tuple[list[Row], Converted]:
        try:
            converted = convert([row for _, row in batch])
        except BatchError as fault:
            raise batch[fault.index][0].error(fault) from None
        if error:
            raise error
        return batch, converted

    pending: deque[Future[tuple[list[Row], Converted]]] = deque()
    threads = ThreadPoolExecutor(at_once)
    try:
        for batch, error in batches:
            pending.append(threads.submit(work, batch, error))
            if len(pending) > 2 * at_once:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
