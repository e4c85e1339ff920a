"""Which of a model's files go with it into checkpoints and exports: all but its weights, pickles and others' work."""

import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

_PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.pickle", "*.joblib", "*.pdparams", "*.nemo", "*.distcp")
# These would still hold the weights from before the training, and some servers prefer them.
_OTHER_WEIGHTS = (
    *("*.gguf", "*.ggml", "*.h5", "*.keras", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.mlpackage/*"),
    *("*.onnx", "*.onnx_data*", "*.onnx.data", "*.bin.index.json", "*.h5.index.json", "*.msgpack.index.json"),
    *("consolidated*.safetensors*", "original/*.safetensors*", "model.*.safetensors", "model-*-of-*.safetensors"),
    "model.safetensors.index.*.json",
)
# Paths within a model's folder, in the pattern language of the Hub's `ignore_patterns`.
NOT_COPIED = (*_PICKLES, *_OTHER_WEIGHTS)
_TRAINERS_FOLDER = re.compile(r"(damaged-)?checkpoint-\d+.*|global_step\d+|__pycache__")


class SourceFiles(NamedTuple):
    copied: dict[str, Path]
    left_out: list[str]


def list_files(folder: Path, weights: Collection[str], others: Collection[Path]) -> SourceFiles:
    """By their paths within `folder`. `weights` are the files that are loaded, and `others` the run's own paths."""
    files, taken = SourceFiles({}, []), {path.resolve() for path in others}
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        # A link back up the tree would never end.
        taken.add(here.resolve())
        for name in sorted(folders):
            if name.startswith(".") or (here / name).resolve() in taken:
                folders.remove(name)
            elif _TRAINERS_FOLDER.fullmatch(name) or _is_run_or_export(here / name):
                folders.remove(name)
                files.left_out.append(f"{(here / name).relative_to(folder).as_posix()}/")
        for path in (here / name for name in sorted(names) if not name.startswith(".") or name == ".gitattributes"):
            name = path.relative_to(folder).as_posix()
            if name in weights or not os.path.isfile(path) or path.resolve() in taken:
                continue
            if any(fnmatchcase(name.lower(), pattern) for pattern in NOT_COPIED) or not _is_plain(path):
                files.left_out.append(name)
            else:
                files.copied[name] = path
    return files


def _is_run_or_export(folder: Path) -> bool:
    is_export = bool(re.fullmatch(r"model-\d+", folder.name)) and os.path.exists(folder / "config.json")
    return is_export or all(os.path.exists(folder / name) for name in ("run.json", "metrics.jsonl"))


def _is_plain(path: Path) -> bool:
    """Whether it can be read, has a name that any store takes, and is no pickle under another name."""
    try:
        path.name.encode()
        with path.open("rb") as file:
            head = file.read(256)
    except (OSError, UnicodeError):
        return False
    # A safetensors file starts with a length, which may be any bytes. What torch.save writes is a zip of a pickle.
    is_pickle = re.match(rb"\x80[\x02-\x05]|PK\x03\x04.*data\.pkl", head, re.DOTALL) and path.suffix != ".safetensors"
    return not is_pickle and "\\" not in path.name
