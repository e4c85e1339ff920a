"""What all readers share: where a row stands, its limits, and reading typed values from it."""

import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from plait.errors import PlaitError

MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64
_MOST_KINDS = 30  # Some notices quote the names in a row, of which a file may hold any number.
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters; split it, or close its open quote"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels; flatten it"
FENCE = re.compile(r"\s*(`{3,}|~{3,})")  # A Markdown code fence, as around data copied from a web page.
# The keys by which data sets say whether a message is trained.
FLAGS = ("weight", "loss", "train", "training", "loss_weight", "loss_scale", "loss_mask")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

Fields = dict[str, Any]


class RowError(Exception):
    """A fault in one row, raised by code that does not know where the row stands."""


class Place(NamedTuple):
    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"

    def error(self, cause: object) -> PlaitError:
        return PlaitError(f"{self}: {cause}")


# A row is one of: a document of a text file (in a tuple if it continues the one before), a line of JSON as bytes, or a
# dict of fields.
Row = tuple[Place, Any]


class NoticeCounts:
    """Counts the rows of each kind that the user should hear about, and remembers the first."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[int, Place]] = {}

    def add(self, kind: str, place: Place) -> None:
        if kind not in self._kinds and len(self._kinds) >= _MOST_KINDS and "'" in kind:
            kind = "further rows with columns or keys that are not read"
        count, first = self._kinds.get(kind, (0, place))
        self._kinds[kind] = count + 1, first

    def to_json(self, files: list[Path]) -> list[Any]:
        """Files are stored by their index, because the cache serves the same contents under any name."""
        kinds = sorted(self._kinds.items())
        return [[kind, count, files.index(first.path), *first[1:]] for kind, (count, first) in kinds]

    @staticmethod
    def notices(stored: list[Any], files: list[Path]) -> list[str]:
        return [f"{kind}: {count:,} (first: {Place(files[file], *at)})" for kind, count, file, *at in stored]


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise RowError(f"the key {repeated!r} stands twice in one object; keep one")
    return fields


JSON_DECODER = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys)


def json_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if before.endswith(",") and after.startswith(("]", "}")):
        return "a comma stands before a closing bracket"
    return "JSON has no comments" if after.startswith(("//", "/*", "#")) else error.msg


def parse_json(text: str) -> Any:
    try:
        value = JSON_DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(f"not valid JSON ({json_fault(error)}: character {error.pos + 1})") from None
    except ValueError as error:  # A number with thousands of digits.
        raise RowError(f"not valid JSON ({error})") from None
    except RecursionError:
        raise RowError(TOO_DEEP) from None
    check_nesting(value, text)
    return value


def check_nesting(value: Any, text: str) -> None:
    """Refuse a `value` that nests too deeply. Most have too few brackets in their JSON `text` to need a walk."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in members for member in group if isinstance(member, dict | list)]
        if not level:
            return
    raise RowError(TOO_DEEP)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    return name.strip().lower()


def with_plain_names(row: Fields) -> Fields:
    fields = {plain_name(name): value for name, value in row.items()}
    if len(fields) < len(row):
        raise RowError(f"two of the keys {reprlib.repr(list(row))} differ only in case or spaces; keep one")
    return fields


def is_filled(value: Any) -> bool:
    return value not in (None, "", [], {})


def string_in(fields: Fields, name: str) -> str:
    value = fields.get(name)
    if not (isinstance(value, str) or value is None):
        raise RowError(f"{name} must be a string, not {reprlib.repr(value)}")
    if value and len(value) > MAX_ROW_CHARACTERS:
        raise RowError(TOO_LARGE)
    return value or ""


def list_in(fields: Fields, name: str) -> list[Any]:
    return list(json_in(fields, name, list) or []) if name in fields else []


def json_in(fields: Fields, name: str, kind: type) -> Any:
    """A list or an object, which a table's cell holds as JSON; None if there is none."""
    value, wanted = fields.get(name), "a list" if kind is list else "an object"
    if isinstance(value, str):
        try:
            value = parse_json(value) if value.strip() else None
        except RowError as error:
            raise RowError(f"{name} must be {wanted}, and its text is {error}") from None
    if value is not None and not isinstance(value, kind):
        raise RowError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
    return value


def decoded(value: Any) -> Any:
    """The list or object that a string spells in JSON, or else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return parse_json(value)
        except RowError:
            return value
    return value


def as_number(value: Any) -> float | None:
    """A flag or a weight, however it is spelt."""
    if isinstance(value, str) and plain_name(value) in _TRUTHS:
        return _TRUTHS[plain_name(value)]
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def strings_in(value: Any) -> Iterator[str]:
    """Every string in a JSON value, at any depth. Keys do not count."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from strings_in(member)
