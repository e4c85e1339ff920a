"""Flags and YAML keys, derived from the fields of a `Settings` class."""

import argparse
import types
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from pydantic.fields import FieldInfo

from plait.cli.config_file import read_config_file
from plait.config.base import Settings, flag_of, unknown_setting
from plait.errors import PlaitError

SettingsT = TypeVar("SettingsT", bound=Settings)


class Parser(argparse.ArgumentParser):
    """Reports a mistake as one message, and takes underscores in a flag for dashes."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{**options, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise PlaitError(f"{message}; see `{self.prog} --help`")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, rest = super().parse_known_args([_with_dashes(word) for word in args], namespace)
        if unknown := [word.partition("=")[0] for word in rest if word.startswith("--")]:
            raise PlaitError(unknown_setting(unknown[0], self._option_string_actions))
        return namespace, rest


def add_flags(parser: argparse.ArgumentParser, settings: type[Settings]) -> None:
    """Add an optional YAML file, and a flag for each field under the heading of the class that declares it."""
    parser.add_argument("config", nargs="?", type=Path, metavar="CONFIG.yaml", help="settings as YAML; flags win")
    for title, fields in sections(settings).items():
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            text = (field.description or "").replace("%", "%%")
            if default := describe_default(field):
                text += f" (default: {default})"
            group.add_argument(flag_of(name), default=argparse.SUPPRESS, help=text, **flag_form(field))


def read_settings(args: argparse.Namespace, settings: type[SettingsT], ignore: Collection[str] = ()) -> SettingsT:
    """The YAML file's values with the flags laid over them. The file may also hold the keys in `ignore`."""
    values = read_config_file(args.config) if args.config else {}
    values = {key: value for key, value in values.items() if key in settings.model_fields or key not in ignore}
    return settings.parse(values | {key: value for key, value in vars(args).items() if key in settings.model_fields})


def sections(settings: type[Settings]) -> dict[str, dict[str, FieldInfo]]:
    """The fields by topic. A topic is named by the docstring of the class that declares its fields."""
    found: dict[str, dict[str, FieldInfo]] = {}
    remaining = dict(settings.model_fields)
    for owner in settings.__mro__:
        for name in vars(owner).get("__annotations__", {}):
            if name in remaining:
                title = (owner.__doc__ or "settings").splitlines()[0].rstrip(".")
                found.setdefault(title, {})[name] = remaining.pop(name)
    return found


def describe_default(field: FieldInfo) -> str:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    if isinstance(default, bool):
        return "on" if default else "off"
    return " ".join(map(str, default)) if isinstance(default, list | tuple) else "" if default is None else str(default)


def flag_form(field: FieldInfo) -> dict[str, Any]:
    kind = _plain_type(field.annotation)
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    form: dict[str, Any] = {}
    if typing.get_origin(kind) in (list, tuple):
        form, kind = {"nargs": "+", "action": "extend"}, _plain_type(typing.get_args(kind)[0])
    if typing.get_origin(kind) is Literal:
        return form | {"metavar": "|".join(typing.get_args(kind))}
    return form | {"metavar": {int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT")}


def _plain_type(annotation: Any) -> Any:
    while typing.get_origin(annotation) in (typing.Union, types.UnionType, typing.Annotated):
        annotation = typing.get_args(annotation)[0]
    return annotation


def _with_dashes(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word
