"""Reading settings from a YAML file, with checks that PyYAML lacks: for repeated keys, and for alias bombs."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from plait.errors import PlaitError

_MOST_MIB, _MOST_MIB_FROM_ALIASES = 16, 1
_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    """Reads a value as its flag would. In YAML 1.1, 0512 is octal and a folder named 2026-01-05 is a date."""

    def construct_integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if re.fullmatch(r"[-+]?[0-9]+", node.value) else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: str(node.value))


def read_config_file(path: Path) -> dict[str, Any]:
    """The values by field name, so `no-shuffle: true` comes back as `shuffle: False`."""
    try:
        with path.open("rb") as file:
            text = file.read((_MOST_MIB << 20) + 1)
        if len(text) > _MOST_MIB << 20:
            raise PlaitError(
                f"{path} is over {_MOST_MIB} MiB, too large for settings; if it is data, give it as --data"
            )
        loader = _Loader(text)
        loader.name = str(path)
        if (root := loader.get_single_node()) is None:
            return {}
        _check(root, len(text), path)
        loaded = loader.construct_document(root)
    except RecursionError:
        raise PlaitError(f"cannot read the settings in {path}: a value holds itself, or is nested too deeply") from None
    except yaml.YAMLError as error:
        hint = "\nIt holds a no-break space, as text from a web page may; retype that" if b"\xc2\xa0" in text else ""
        raise PlaitError(f"cannot read the settings in {path}: {error}{hint}") from None
    # The last three come of a value that does not fit its tag, such as `!!int many`.
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise PlaitError(f"cannot read the settings in {path}: {error}") from None
    if not isinstance(loaded, dict | None):
        raise PlaitError(f"{path} must hold lines of `key: value`, such as `seq_len: 2048`")
    values = {}
    for key, value in (loaded or {}).items():
        name = str(key).replace("-", "_")
        if name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        values[name] = value
    return values


def _check(root: yaml.Node, size: int, path: Path) -> None:
    """Measure the file with its aliases expanded. An alias is the node that it names, so each is visited once."""

    @cache
    def expanded_size(node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1
        if isinstance(node, yaml.SequenceNode):
            return sum(map(expanded_size, node.value)) + 1
        _refuse_repeats([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)], path)
        return sum(expanded_size(key) + expanded_size(value) for key, value in node.value) + 1

    if expanded_size(root) > size + (_MOST_MIB_FROM_ALIASES << 20):
        raise PlaitError(f"the aliases in {path} add over {_MOST_MIB_FROM_ALIASES} MiB to it; use fewer")


def _refuse_repeats(keys: list[yaml.ScalarNode], path: Path) -> None:
    seen: dict[str, yaml.ScalarNode] = {}
    for key in keys:
        name = key.value.replace("-", "_").removeprefix("no_")
        if name in seen and key.tag != _MERGE:
            places = (f"`{it.value}` on line {it.start_mark.line + 1}" for it in (seen[name], key))
            raise PlaitError(f"{path} gives {name} twice, as {' and '.join(places)}; remove one")
        seen[name] = key
