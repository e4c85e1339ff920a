"""Which of a model's files checkpoints and exports carry: all but weights, pickles, keys and unrelated folders."""

import os
import re
from collections.abc import Callable, Collection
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
# Exports get uploaded, and a model's folder may also be its owner's working folder, with keys in it.
_SECRETS = re.compile(
    r".*\.(pem|key|p12|pfx|env)|id_(rsa|dsa|ecdsa|ed25519).*|(.*[_.-])?(credentials|secrets?)(\.\w+)?"
    r"|((hf|api|access|auth)[_-]?)?token(\.txt)?"
)
_UNRELATED_FOLDER = re.compile(r"((damaged|abandoned|replaced)-)?checkpoint-\d+.*|global_step\d+|__pycache__|wandb")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# What a run writes, if its folder is the model's.
_RUNS_OWN = re.compile(r"(run|trace|plait-lineage)\.json|(events|metrics|abandoned-metrics-.*)\.jsonl|tensorboard")


class SourceFiles(NamedTuple):
    copied: dict[str, Path]
    left_out: list[str]


def list_files(
    folder: Path, weights: Collection[str], others: Collection[Path], repeats_weights: Callable[[Path], bool]
) -> SourceFiles:
    """The files to copy and to leave out, by path within `folder`. `weights` and the run's `others` are skipped."""
    files, taken = SourceFiles({}, []), {path.resolve() for path in others}
    if folder.resolve() in taken or _is_run(folder):
        taken |= {path.resolve() for path in folder.iterdir() if _RUNS_OWN.fullmatch(path.name)}
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        # Or a link back up the tree would be followed for ever.
        taken.add(here.resolve())
        for path in (here / name for name in sorted(folders)):
            if path.name.startswith(".") or path.resolve() in taken:
                folders.remove(path.name)
            elif _is_unrelated(path, repeats_weights) or _leads_away(path, folder):
                folders.remove(path.name)
                files.left_out.append(f"{path.relative_to(folder).as_posix()}/")
        for path in (here / name for name in sorted(names) if not name.startswith(".") or name == ".gitattributes"):
            name = path.relative_to(folder).as_posix()
            if name in weights or not os.path.isfile(path) or path.resolve() in taken:
                continue
            is_listed = any(fnmatchcase(name.lower(), pattern) for pattern in NOT_COPIED)
            is_secret = any(_SECRETS.fullmatch(it.name.lower()) for it in (path, path.resolve()))
            if is_listed or is_secret or not _is_plain(path, name) or repeats_weights(path):
                files.left_out.append(name)
            else:
                files.copied[name] = path
    return files


def _is_run(folder: Path) -> bool:
    return all(os.path.exists(folder / name) for name in ("run.json", "metrics.jsonl"))


def _is_unrelated(folder: Path, repeats_weights: Callable[[Path], bool]) -> bool:
    """A run, a checkpoint, an export or a Python environment."""
    is_environment = any(os.path.exists(folder / name) for name in _ENVIRONMENT_MARKS)
    if _UNRELATED_FOLDER.fullmatch(folder.name) or is_environment or _is_run(folder):
        return True
    return os.path.exists(folder / "config.json") and any(map(repeats_weights, folder.glob("*.safetensors")))


def _leads_away(path: Path, model: Path) -> bool:
    """Whether a folder is a link that leads out of this model's folder, and not into another model's."""
    target = path.resolve()
    is_part = target.is_relative_to(model.resolve()) or os.path.exists(target.parent / "config.json")
    return path.is_symlink() and not is_part


def _is_plain(path: Path, name: str) -> bool:
    """Whether it can be read, has a name that any store takes, and is no pickle under another name."""
    try:
        name.encode()
        with path.open("rb") as file:
            head = file.read(256)
    except (OSError, UnicodeError):
        return False
    # A safetensors file starts with a length, which may be any bytes. What torch.save writes is a zip of a pickle.
    is_pickle = re.match(rb"\x80[\x02-\x05]|PK\x03\x04.*data\.pkl", head, re.DOTALL) and path.suffix != ".safetensors"
    return not is_pickle and "\\" not in name
