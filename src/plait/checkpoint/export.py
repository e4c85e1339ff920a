"""A checkpoint's weights as a plain Hugging Face model, streamed by one process."""

import secrets
import shutil
from pathlib import Path

import torch

from plait.checkpoint.blocks import CheckedReader
from plait.checkpoint.catalog import Folder
from plait.checkpoint.description import describe_as
from plait.checkpoint.manifest import StoredTensor
from plait.checkpoint.read import read_segments
from plait.checkpoint.store import LocalStore, Sink, Store
from plait.checkpoint.tensor_file import (
    DTYPES,
    Entry,
    bytes_of,
    file_name,
    index_name,
    into_files,
    make_header,
    make_index,
    safetensors_name,
    staged,
    torch_name,
)
from plait.errors import PlaitError


def export(folder: Folder, out: Path, dtype: torch.dtype | None = None, ema: bool = False) -> None:
    """`out` appears whole or not at all. The dtype is the run's unless one is given."""
    if ema and "ema" not in folder.manifest.tensors:
        raise PlaitError(f"{folder} has no EMA; a run keeps one only with --ema-decay")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PlaitError(f"{out} already exists, and is left untouched; name a new folder")
    out = out.resolve()
    store, working = LocalStore(out.parent), f".{out.name}.{secrets.token_hex(4)}.partial"
    store.make_folder(working)
    try:
        _write_model(folder, LocalStore(out.parent / working), dtype or DTYPES[folder.manifest.precision], ema)
        store.rename(working, out.name)
        store.sync_folder("")
    finally:
        shutil.rmtree(out.parent / working, ignore_errors=True)


def _write_model(folder: Folder, store: Store, dtype: torch.dtype, ema: bool) -> None:
    manifest = folder.manifest
    reader, wanted = folder.reader(manifest), safetensors_name(dtype)
    # The stored model is the masters rounded, so if it has the right dtype it is the same and half as much to read.
    is_ready = all(tensor.dtype == wanted for tensor in manifest.parameters.values())
    sources = manifest.tensors["model"] if is_ready else manifest.best_weights
    sources = sources | (manifest.tensors["ema"] if ema else {})
    entries = [Entry(key, it.dtype if key in manifest.extras else wanted, it.shape) for key, it in sources.items()]
    files = into_files(entries)
    placed: dict[str, StoredTensor] = {}
    for number, held in enumerate(files, start=1):
        name = file_name("model", number, len(files)) if len(files) > 1 else "model.safetensors"
        header, tensors = make_header(name, held, {})
        placed |= tensors
        with store.writing(name) as sink:
            sink.write(memoryview(header))
            for entry in held:
                _copy(reader, sources[entry.key], entry, sink)
    description = {name: reader.read_file(name) for name in manifest.description}
    index = {index_name("model"): make_index(placed, {})} if len(files) > 1 else {}
    for name, data in (describe_as(description, torch_name(dtype)) | index).items():
        store.make_folder(parent := name.rpartition("/")[0])
        store.put(name, data)
        store.sync_folder(parent)
    store.sync_folder("")


def _copy(reader: CheckedReader, stored: StoredTensor, entry: Entry, sink: Sink) -> None:
    for values in read_segments(reader, stored):
        cast = staged(values, DTYPES[entry.dtype])
        if entry.dtype == "F16" and bool((cast.isinf() & values.isfinite()).any()):
            raise PlaitError(f"{entry.key} has values too large for fp16; export in bf16 or fp32")
        sink.write(bytes_of(cast))
