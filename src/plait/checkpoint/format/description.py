"""The files that describe a model: its config, generation config and tokenizer."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait.errors import PlaitError

_DTYPE_KEYS = ("dtype", "torch_dtype")  # The second is the spelling before transformers 5.


def read_description(files: Mapping[str, Path]) -> dict[str, bytes]:
    """Hold the files in memory, because their folder may be gone by the time of a save."""
    try:
        return {name: path.read_bytes() for name, path in files.items()}
    except OSError as error:
        raise PlaitError(f"cannot read the model's file {error.filename}: {error.strerror}") from None


def describe_as(files: Mapping[str, bytes], dtype: str) -> dict[str, bytes]:
    """The same files, with a config that names `dtype`, so that `from_pretrained` does not cast the weights."""
    config = None
    with suppress(KeyError, ValueError):
        config = json.loads(files["config.json"])
    if not isinstance(config, dict):
        return dict(files)
    changed = _with_dtype(config, dtype)
    changed.pop("transformers_weights", None)  # It names the source's weight file.
    if not any(key in changed for key in _DTYPE_KEYS):
        changed["dtype"] = dtype
    if changed == config:
        return dict(files)
    return {**files, "config.json": json.dumps(changed, indent=2).encode() + b"\n"}


def is_same_config(source: bytes, stored: bytes) -> bool:
    """Whether `source` differs from `stored` in its dtype at most, and so can stand for it."""
    try:
        first, second = (_with_dtype(json.loads(it) | dict.fromkeys(_DTYPE_KEYS), "") for it in (source, stored))
    except (ValueError, TypeError):
        return False
    return first == second


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    inner = {key: value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)}
    changed = config | {key: _with_dtype(value, dtype) for key, value in inner.items()}
    return changed | {key: dtype for key in _DTYPE_KEYS if key in config}
