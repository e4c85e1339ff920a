"""Rows of tables: CSV and TSV, Parquet and Arrow."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from plait.data.documents import Columns
from plait.data.readers.sources import format_of
from plait.data.rows import (
    FENCE,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    NoticeCounts,
    Place,
    Row,
    RowError,
    parse_json,
    plain_name,
)
from plait.errors import PlaitError

ARROW_FORMATS = (".parquet", ".arrow")
_HEADER_WITHIN_LINES = 20
_ARROW_BATCH_ROWS = 256
_CHANGED_BY_ARROW = re.compile(r"tool|function|kwargs|arrow\.json")
_TEXTS = ("content", "text", "prompt", "completion")
_NO_DELIMITER = "\ufdd0"  # A lone column does not show its delimiter, and needs none: each record is one cell.


def delimited_rows(lines: Iterator[str], path: Path, columns: Columns, counts: NoticeCounts) -> Iterator[Row]:
    """Every cell stays a string, so that `NA` and `007` are what they were."""
    csv.field_size_limit(sys.maxsize)  # `_records` limits the whole row instead.
    top = list(islice(lines, _HEADER_WITHIN_LINES))
    if not "".join(top).strip():
        return
    above, delimiter = _find_header(top, path, columns)
    spaced = top[above].count(f"{delimiter} ") == top[above].count(delimiter) > 0
    if spaced:
        counts.add("tables whose cells are read without the spaces after each delimiter", Place(path, above + 1))
    for number, line in enumerate(top[:above], 1):
        if line.strip(f" \n{delimiter}"):
            counts.add("lines above a table's header, left out", Place(path, number))
    rest = chain(top[above:], lines)
    records = _records(rest, delimiter, spaced, Place(path, above + 1))
    fences = [found[1] for line in top[:above] if (found := FENCE.match(line))]
    place, header = next(records)
    _used_columns(header, columns, place)
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    names = [plain_name(name) or f"column {number}" for number, name in enumerate(header, 1)]
    for place, cells in records:
        if fences and re.fullmatch(rf"\s*{fences[-1]}+\s*", "".join(cells)):
            for number, line in enumerate(chain(["`"], rest), place.number):
                if line.strip():
                    counts.add("lines from a table's closing Markdown fence on, left out", Place(path, number))
            return
        if len(cells) < width or any(cells[len(header) :]):
            raise place.error(
                f"the row has {len(cells)} cells and the header has {len(header)}; "
                f"put a cell that holds {delimiter!r} or a line break in double quotes"
            )
        if width > 1 and [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:
            counts.add("repeats of a table's header, left out", place)
        else:
            yield place, dict(zip(names, cells, strict=False))


def _find_header(top: list[str], path: Path, columns: Columns) -> tuple[int, str]:
    """The first line that names the columns we need, and the delimiter under which it does."""
    delimiters = "\t,;|" if format_of(path) == ".tsv" else ",;\t|"
    for index, line in enumerate(top):
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if columns.shape_of(map(plain_name, names)):
                return index, delimiter if len(names) > 1 else _NO_DELIMITER
    number, line = next((number, line) for number, line in enumerate(top, 1) if line.strip())
    raise Place(path, number).error(columns.not_found([line.strip()]))


def _records(lines: Iterable[str], delimiter: str, spaced: bool, place: Place) -> Iterator[tuple[Place, list[str]]]:
    """The records that are not blank, each with the line on which it starts."""
    first, size = place.number, 0

    def limited() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_ROW_CHARACTERS:
                raise place.error(TOO_LARGE)
            yield line

    reader = csv.reader(limited(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield place, cells
            place, size = place._replace(number=first + reader.line_num), 0
    except csv.Error as error:
        raise place.error(
            f'a quote in this row is not closed properly ({error}); enclose the cell in " and double each " within it'
        ) from None


def _used_columns(header: list[str], columns: Columns, place: Place) -> list[int]:
    names = [plain_name(name) for name in header]
    used = [index for index, name in enumerate(names) if name in columns.names]
    for index in used:
        if names.count(names[index]) > 1:
            raise place.error(f"two columns are named {names[index]!r}; rename one")
    return used


def arrow_rows(stream: Any, path: Path, columns: Columns) -> Iterator[Row]:
    import pyarrow

    number = 0
    try:
        for batch, unread in _arrow_batches(stream, path, columns):
            changed = [it for it in batch.schema if _CHANGED_BY_ARROW.search(f"{plain_name(it.name)} {it.type}")]
            for start in range(0, len(batch), _ARROW_BATCH_ROWS):
                for row in batch.slice(start, _ARROW_BATCH_ROWS).to_pylist():
                    row |= {it.name: _as_written(row[it.name], it.type, it.name) for it in changed}
                    number += 1
                    yield Place(path, number, "row"), row | unread
    except (pyarrow.ArrowException, RowError) as error:
        raise PlaitError(f"cannot read {path} at row {number + 1}: {error}") from None


def _as_written(value: Any, kind: Any, name: str = "") -> Any:
    """Undo what Arrow did to a value to fit it in a column.

    Every tool and call gets the keys of all the others, as nulls, which a template would write out. And `datasets`
    stores values of mixed types as JSON text.
    """
    if value is not None and getattr(kind, "extension_name", None) == "arrow.json":
        parsed = parse_json(value)
        # A text that is itself JSON, such as the reply 42, is stored there with no quotes.
        is_parts = isinstance(parsed, list) and set(map(type, parsed)) == {dict} and parsed[0].keys() & {"type", "role"}
        return value if name in _TEXTS and not (isinstance(parsed, str) or is_parts) else parsed
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, list):
        return [_as_written(member, kind.value_type) for member in value]
    if isinstance(value, dict):
        filled = {key: _as_written(it, kind.field(key).type, key) for key, it in value.items() if it is not None}
        return value | filled if "tool_calls" in value else filled  # A message's content may be null.
    return value


def _arrow_batches(stream: Any, path: Path, columns: Columns) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Batches of just the columns that we read, and a stand-in for each of the others, which may hold images."""
    import pyarrow.ipc
    import pyarrow.parquet

    unread: dict[str, Any] = {}

    def wanted(names: list[str]) -> list[str]:
        unread.update({name: ... for name in map(plain_name, names) if name not in columns.names})
        if not columns.shape_of(map(plain_name, names)):
            raise RowError(columns.not_found(names))
        return [names[index] for index in _used_columns(names, columns, Place(path, 1, "row"))]

    if format_of(path) == ".parquet":
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = table.iter_batches(_ARROW_BATCH_ROWS, columns=wanted(table.schema_arrow.names), use_threads=False)
    else:
        if stream.peek(8).startswith(b"ARROW1"):  # Arrow's file format is its stream format behind these 8 bytes.
            stream.read(8)
        reader = pyarrow.ipc.open_stream(stream)
        names = wanted(reader.schema.names)
        batches = (batch.select(names) for batch in reader)
    yield from ((batch, unread) for batch in batches)
