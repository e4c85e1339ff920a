"""Telling one model from another, wherever its files lie and however they are sharded."""

import json
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open

from plait.hub.download import read_config

_IMMATERIAL = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache")


def fingerprint(folder: Path, *, weights: bool) -> str:
    """A digest of the config and, with `weights`, of each tensor's start, which tells a fine-tune from its base."""
    config = {key: value for key, value in read_config(folder).items() if key not in _IMMATERIAL}
    digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
    for name, rows in sorted(_first_rows(folder).items() if weights else ()):
        digest.update(name.encode() + rows.flatten()[:4096].float().numpy().tobytes())
    return digest.hexdigest()


def _first_rows(folder: Path) -> dict[str, torch.Tensor]:
    rows = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not a mapping)
                tensor = file.get_slice(name)
                rows[name] = (tensor[:1] if tensor.get_shape() else file.get_tensor(name)).clone()
    return rows
