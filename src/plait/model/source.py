"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plait.errors import PlaitError, first_line

# What describes a model and its tokenizer, as opposed to its weights.
DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_INDEX = "model.safetensors.index.json"
_WEIGHT_FILES = ("model-*.safetensors", "model.safetensors*")


def find_model(name: str, *, weights: bool) -> Path:
    """The local folder of a model, downloaded first if `name` is a Hub id."""
    return _find(name, [*DESCRIPTION_FILES, *([_INDEX] if weights else [])], weights)


def find_config(name: str) -> Path:
    """Likewise, but of a Hub model only config.json is fetched."""
    return _find(name, ["config.json"], weights=False)


def description_files(folder: Path) -> dict[str, Path]:
    """The config, generation config and tokenizer files of a model, by their path within its folder."""
    found = (path for pattern in DESCRIPTION_FILES for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in sorted(found)}


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise PlaitError(f"cannot read {path}: {error}") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise PlaitError(f"{path} names no model_type, so it is not a Hugging Face model's config")
    return config


def _find(name: str, small_files: Sequence[str], weights: bool) -> Path:
    # Unlike pathlib's, these raise nothing for an unknown user, a name that is too long or a closed folder.
    folder = Path(os.path.expanduser(name))
    if not os.path.exists(folder):
        folder = _download(name, small_files, progress=False)
        if weights and not _has_weights(folder):
            folder = _download(name, [*small_files, *_WEIGHT_FILES], progress=True)
    if not os.path.isfile(folder / "config.json"):
        raise PlaitError(f"--model {name} has no config.json; give a Hugging Face model's folder or Hub id")
    return folder.resolve()


def _has_weights(snapshot: Path) -> bool:
    """The Hub's cache shows a file only once it is whole."""
    try:
        names = json.loads((snapshot / _INDEX).read_bytes())["weight_map"].values()
        return all((snapshot / name).is_file() for name in set(names))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return (snapshot / "model.safetensors").is_file()


def _download(name: str, patterns: Sequence[str], progress: bool) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise PlaitError(f"--model {name}: no such folder")
    try:
        return Path(
            str(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=None if progress else Hidden))
        )
    except Exception as error:  # The Hub client raises its own errors, its HTTP library's and the system's.
        cause = first_line(error)
        raise PlaitError(
            f"--model {name} is not a folder, and the Hugging Face Hub did not supply it ({cause}). "
            "Check the name; a gated model also needs `hf auth login`."
        ) from None
