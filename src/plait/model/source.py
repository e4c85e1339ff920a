"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

from plait.errors import PlaitError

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
_WEIGHT_FILES = ("model.safetensors", "model-*.safetensors", "model.safetensors*")


def find_model(name: str, *, weights: bool) -> Path:
    """The local folder of a model, downloaded first if `name` is a Hub id."""
    folder = Path(name).expanduser()
    if not folder.exists():
        folder = _download(name, [*DESCRIPTION_FILES, *(_WEIGHT_FILES if weights else ())])
    if not (folder / "config.json").is_file():
        raise PlaitError(f"--model {name} has no config.json; give a Hugging Face model's folder or Hub id")
    return folder.resolve()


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
    if not isinstance(config, dict) or "model_type" not in config:
        raise PlaitError(f"{path} names no model_type, so it is not a Hugging Face model's config")
    return config


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise PlaitError(f"--model {name}: no such folder")
    try:
        return Path(str(snapshot_download(name, allow_patterns=patterns)))
    except Exception as error:  # The Hub client raises its own errors, its HTTP library's and the system's.
        cause = str(error).strip().partition("\n")[0]
        raise PlaitError(
            f"--model {name} is not a folder, and the Hugging Face Hub did not supply it ({cause}). "
            "Check the name; a gated model also needs `hf auth login`."
        ) from None
