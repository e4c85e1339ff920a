"""The base of every group of settings. Flags, YAML keys and their reference all derive from these fields."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from plait.errors import PlaitError

_MOST_ERRORS = 10
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 2, 200, 200


class Settings(BaseModel):
    """A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=()
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate a user's values, whose keys may be written with dashes or underscores."""
        values = {str(key).replace("-", "_"): value for key, value in values.items()}
        for key in values:
            if key not in cls.model_fields:
                raise PlaitError(unknown_setting(flag_of(key), map(flag_of, cls.model_fields)))
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise PlaitError("; ".join(map(_describe, error.errors()[:_MOST_ERRORS]))) from None


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def unknown_setting(given: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(given, list(known), n=1)
    return f"unknown setting {given}; " + (f"did you mean {nearest[0]}?" if nearest else "see --help")


def _describe(error: Mapping[str, Any]) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return str(message)
    flag = flag_of(str(error["loc"][0]))
    return f"{flag} is required" if error["type"] == "missing" else f"{flag} {_BRIEF.repr(error['input'])}: {message}"
