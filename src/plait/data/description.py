"""Copies of a model's config and tokenizer files, changed to suit a run's data. Checkpoints carry such a copy."""

import json
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from plait.data.cache import cached, digest_of_file
from plait.errors import PlaitError
from plait.hub.download import description_files

GENERATION, TOKENIZER_SETTINGS = "generation_config.json", "tokenizer_config.json"


def changed_copy(
    folder: Path, inputs: Any, change: Callable[[Path], dict[str, Any] | None]
) -> tuple[Path, dict[str, Any]]:
    """A cached copy of the files after `change`, and what that returned. `inputs` are all that it depends on."""
    files = description_files(folder)

    def build(copy: Path) -> dict[str, Any]:
        for name, path in files.items():
            (copy / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy / name)
        return change(copy) or {}

    return cached("description", [{name: digest_of_file(path) for name, path in files.items()}, inputs], build)


def with_files(folder: Path, files: dict[str, dict[str, Any]]) -> Path:
    """A copy in which these JSON `files` are replaced, or the folder itself if there are none."""
    return changed_copy(folder, files, lambda copy: write_files(copy, files))[0] if files else folder


def stopping_at(folder: Path, tokens: Iterable[int]) -> dict[str, dict[str, Any]]:
    """A generation config that also stops at these tokens, under its file name. Empty if the model's own does."""
    if not (tokens := list(tokens)):
        return {}
    generation, config = read_json(folder / GENERATION), read_json(folder / "config.json")
    config = (config.get("text_config") or {}) | {key: it for key, it in config.items() if it is not None}
    if not generation:
        generation = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}
    own = generation.get("eos_token_id")
    stops = config.get("eos_token_id") if own is None else own
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    missing = [token for token in tokens if token not in stops]
    if not missing and own is not None:
        return {}
    generation.pop("_from_model_config", None)  # It lets config.json overrule this file.
    return {GENERATION: generation | {"eos_token_id": stops + missing}}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError) as error:
        raise PlaitError(f"cannot read {path}: {error}") from None


def write_files(folder: Path, files: dict[str, dict[str, Any]]) -> None:
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values, indent=2) + "\n")
