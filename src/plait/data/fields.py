"""Taking values of the expected types from a row or a message. A table's cell holds them all as text."""

import reprlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from plait.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, RowError, parse_json

Fields = dict[str, Any]

FLAGS = ("weight", "loss", "train", "training", "loss_weight", "loss_scale", "loss_mask")  # Of what is trained.
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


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
    """At any depth, but for keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from strings_in(member)
