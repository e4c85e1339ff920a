"""What all readers share: a row's place, the limits on a row, and the count of what was left out."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from plait.errors import PlaitError

MAX_ROW_CHARACTERS = 1 << 24
MAX_NESTING = 64
_MOST_KINDS = 30  # Some notices quote the names in a row, of which a file may hold any number.
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters; split it, or close its open quote"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels; flatten it"
FENCE = re.compile(r"\s*(`{3,}|~{3,})")  # Around what was copied from a Markdown page.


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


# A document of a text file (in a tuple if it continues the last), the bytes of a line of JSON, or a row's fields.
Row = tuple[Place, Any]


class Tally:
    """Counts what a user should hear about, once for each kind."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[int, Place]] = {}

    def add(self, kind: str, place: Place) -> None:
        if kind not in self._kinds and len(self._kinds) >= _MOST_KINDS and "'" in kind:
            kind = "further rows with columns or keys that are not read"
        count, first = self._kinds.get(kind, (0, place))
        self._kinds[kind] = count + 1, first

    def to_json(self, files: list[Path]) -> list[Any]:
        """Files go by their number, since the same content may come back under another name."""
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
    """Refuse a `value` that nests too deeply. Its JSON `text` mostly has too few brackets to need a look."""
    if text.count("[") + text.count("{") <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING):
        members = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        level = [member for group in members for member in group if isinstance(member, dict | list)]
        if not level:
            return
    raise RowError(TOO_DEEP)
