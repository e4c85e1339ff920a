"""From a file's bytes to its rows, a few at a time, whatever its format, compression and encoding."""

import gzip
import io
import json
import re
import reprlib
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any, TextIO

from plait.data.documents import Columns, Continuation
from plait.data.readers.sources import format_of
from plait.data.readers.tables import ARROW_FORMATS, arrow_rows, delimited_rows
from plait.data.rows import (
    FENCE,
    JSON_DECODER,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    NoticeCounts,
    Place,
    Row,
    RowError,
    check_nesting,
    json_fault,
    parse_json,
)
from plait.errors import PlaitError

TEXT_DOCUMENT_CHARACTERS = 1 << 20
_JSON_CHUNK = 1 << 16
_NOT_JSON_SPACE = re.compile(r"[^ \t\n]")
# A zero, or several control characters close together. Logs hold backspaces, escapes and the odd other one.
_CONTROL = r"[\x00-\x06\x0e-\x1a\x1c-\x1f]"
_BINARY = re.compile(rf"{_CONTROL}(?:(?<=\x00)|.?{_CONTROL}.?{_CONTROL})")
_NOT_TEXT = (
    "this is not text: it has a zero byte or a run of control characters, as binary data and UTF-16 with no byte order "
    "mark do; save it as UTF-8 text without those"
)
_FENCE_LINE = re.compile(FENCE.pattern + r"\w*")
_FENCES = "lines of a Markdown fence, left out"


def read_rows(
    file: io.BufferedReader, path: Path, columns: Columns, text_unit: str, counts: NoticeCounts
) -> Iterator[Row]:
    """Each row with its place, in a form that `parsed` takes."""
    place = None
    try:
        for place, row in _rows(_decompressed(file), path, columns, text_unit, counts):
            yield place, row
    except (OSError, EOFError, zlib.error, ValueError) as error:
        where = f" past {place.unit} {place.number}" if place else ""
        raise PlaitError(f"cannot read {path}{where}: {error}; the file is cut short or damaged") from None
    if place is None:
        counts.add("files with no rows", Place(path, 1))


def parsed(row: Any) -> Any:
    """A text, or a row's fields. Lines of JSON are parsed here, not by the one reader, so that workers share that."""
    if not isinstance(row, bytes):
        return Continuation(*row) if isinstance(row, tuple) else row
    try:
        value = parse_json(row.decode(errors="surrogatepass"))
    except RowError as error:
        raise RowError(f"{error}; a line holds one whole JSON object") from None
    return _json_object(value)


def _rows(stream: Any, path: Path, columns: Columns, text_unit: str, counts: NoticeCounts) -> Iterator[Row]:
    suffix = format_of(path)
    if suffix in ARROW_FORMATS:
        return arrow_rows(stream, path, columns)
    text = _decoded(stream, path)
    if suffix == ".txt":
        return _whole_text(text, path) if text_unit == "file" else _short_texts(_lines(text, path), path, text_unit)
    if suffix in (".csv", ".tsv"):
        return delimited_rows(_lines(text, path), path, columns, counts)
    is_array = stream.peek(64).decode(text.encoding, "ignore").lstrip().startswith("[")
    if suffix == ".json" or is_array:
        return _JsonValues(text, path).rows(counts)
    return _json_lines(_lines(text, path), path, counts)


def _decompressed(file: io.BufferedReader) -> Any:
    magic = file.peek(4)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # The second opens what pzstd writes.
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    return file


def _decoded(stream: Any, path: Path) -> TextIO:
    """Every line end becomes "\\n". Bad bytes become surrogates, so that the row that holds them can be named."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    if encoding.endswith(("-le", "-be")):  # Such a name means a guess from zero bytes, with no byte order mark.
        raise Place(path, 1).error(_NOT_TEXT)
    return io.TextIOWrapper(stream, encoding, "surrogateescape")


def _refuse_binary(text: str, path: Path, number: int) -> None:
    """`text` starts on the line with that number."""
    if found := _BINARY.search(text):
        raise Place(path, number + text.count("\n", 0, found.start())).error(_NOT_TEXT)


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        _refuse_binary(line, path, number)
        if len(line) > MAX_ROW_CHARACTERS:
            raise Place(path, number).error(TOO_LARGE)
        yield line


def _text_row(place: Place, text: str) -> Row:
    """A document of a text file spans many lines, so point at the very line of a bad byte."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        place = place._replace(number=place.number + text.count("\n", 0, error.start))
    return place, text.strip("\n")


def _whole_text(text: TextIO, path: Path) -> Iterator[Row]:
    """The file as one document or, to keep memory flat, as several large ones."""
    number, held, is_first = 1, "", True
    while held := held + text.read(TEXT_DOCUMENT_CHARACTERS - len(held)):
        _refuse_binary(held, path, number)
        cut = len(held)
        if cut == TEXT_DOCUMENT_CHARACTERS:
            breaks = (held.rfind(gap, cut // 2) for gap in ("\n\n", "\n", " "))
            cut = next((at for at in breaks if at > 0), cut)
            if held.startswith(" ", cut):  # A run of spaces belongs with the word after it.
                cut = len(held[:cut].rstrip(" ")) or cut
        document, held = held[:cut], held[cut:]
        if not document.isspace():
            place, document_text = _text_row(Place(path, number), document)
            yield place, document_text if is_first else (document_text,)
            is_first = False
        number += document.count("\n")


def _short_texts(lines: Iterable[str], path: Path, unit: str) -> Iterator[Row]:
    for blank, run in groupby(enumerate(lines, 1), key=lambda numbered: numbered[1].isspace()):
        if blank:
            continue
        if unit == "line":
            yield from (_text_row(Place(path, number), line) for number, line in run)
            continue
        number, first = next(run)
        paragraph = io.StringIO()
        for _, line in chain([(number, first)], run):
            if paragraph.tell() + paragraph.write(line) > MAX_ROW_CHARACTERS:
                raise Place(path, number).error(TOO_LARGE)
        yield _text_row(Place(path, number), paragraph.getvalue())


def _json_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RowError(f'a row must be an object such as {{"text": "..."}}, not {reprlib.repr(value)}')
    return value


def _json_lines(lines: Iterable[str], path: Path, counts: NoticeCounts) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # Files joined by `cat` keep their byte order marks.
        if FENCE.match(line):
            counts.add(_FENCES, Place(path, number))
        elif line.strip():
            yield Place(path, number), line.encode(errors="surrogatepass")


class _JsonValues:
    """The members of a JSON array, or a run of JSON objects, without reading the whole file as `json.load` would."""

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text, self._path = text, path
        self._held, self._at, self._line = "", 0, 1

    def rows(self, counts: NoticeCounts | None = None) -> Iterator[Row]:
        while self._peek():
            if counts and (fence := _FENCE_LINE.match(self._held, self._at)):
                counts.add(_FENCES, Place(self._path, self._line))
                self._advance(fence.end())
            elif not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    raise Place(self._path, self._line).error("not valid JSON (expected ',' or ']' after a row)")

    def _value(self) -> Row:
        self._peek()
        place = Place(self._path, self._line)
        try:
            value, end = self._decode()
            if end - self._at > MAX_ROW_CHARACTERS:
                raise RowError(TOO_LARGE)
            check_nesting(value, self._held[self._at : end])
            _json_object(value)
        except json.JSONDecodeError as error:
            self._advance(error.pos)
            raise Place(self._path, self._line).error(f"not valid JSON ({json_fault(error)})") from None
        except RecursionError:
            raise place.error(TOO_DEEP) from None
        except RowError as error:
            raise place.error(error) from None
        self._advance(end)
        return place, value

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return JSON_DECODER.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                # Only an open string or a fault in the last few characters can come from where the reading stopped.
                if error.pos < len(self._held) - 16 and not error.msg.startswith("Unterminated string"):
                    raise
                if len(self._held) - self._at > MAX_ROW_CHARACTERS:
                    raise RowError(TOO_LARGE) from None
                if not self._read_more():
                    raise

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while not (found := _NOT_JSON_SPACE.search(self._held, self._at)):
            self._advance(len(self._held))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, to: int) -> None:
        self._line += self._held.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        more = self._text.read(max(_JSON_CHUNK, len(self._held) - self._at))
        _refuse_binary(more, self._path, self._line + self._held.count("\n", self._at))
        if more:
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)
