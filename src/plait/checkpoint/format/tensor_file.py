"""The safetensors format. Its library takes whole tensors and Plait streams ranges, so headers are made here."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait.checkpoint.format.blocks import FileReader
from plait.checkpoint.format.manifest import DTYPES, GROUP, Encoding, StoredTensor, row_bytes, stored_bytes
from plait.errors import Damage, PlaitError

LARGEST_FILE = 4 << 30  # A larger tensor has a file to itself.
_LARGEST_HEADER = 100_000_000  # The limit that safetensors sets.


class Entry(NamedTuple):
    """A tensor to be written."""

    key: str
    dtype: str
    shape: tuple[int, ...]
    encoding: Encoding | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.numel, self.dtype, self.encoding)


def torch_name(dtype: torch.dtype) -> str:
    """Such as "bfloat16", which `getattr(torch, ...)` turns back."""
    return str(dtype).removeprefix("torch.")


def safetensors_name(dtype: torch.dtype) -> str:
    for name, known in DTYPES.items():
        if known == dtype:
            return name
    raise PlaitError(f"a checkpoint cannot hold a tensor of {dtype}; make that buffer non-persistent")


def bytes_of(flat: Tensor) -> memoryview:
    """The memory of a flat, contiguous CPU tensor."""
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(bytearray())


def scratch(numel: int, dtype: torch.dtype) -> Tensor:
    """A short-lived CPU buffer. It comes from numpy, since glibc reuses torch's aligned blocks badly, and grows."""
    if not numel:
        return torch.empty(0, dtype=dtype)
    return torch.from_numpy(np.empty(numel * dtype.itemsize, np.uint8)).view(dtype)


def staged(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Flat values on the CPU in that dtype, copied only if need be."""
    return values if values.is_cpu and values.dtype == dtype else scratch(len(values), dtype).copy_(values)


def into_files(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Divide tensors among files. Those with the widest elements come first, which keeps every tensor aligned."""
    files: list[list[Entry]] = []
    size = 0
    for entry in sorted(entries, key=lambda entry: -(1 if entry.encoding else DTYPES[entry.dtype].itemsize)):
        if not files or size + entry.nbytes > LARGEST_FILE:
            files.append([])
            size = 0
        files[-1].append(entry)
        size += entry.nbytes
    return files


def file_name(part: str, number: int, count: int) -> str:
    return f"{part}-{number:05}-of-{count:05}.safetensors"


def index_name(part: str) -> str:
    return f"{part}.safetensors.index.json"


def make_header(file: str, entries: list[Entry], mark: Mapping[str, str]) -> tuple[bytes, dict[str, StoredTensor]]:
    """The bytes that start a file of these tensors, and where in it each will lie."""
    table, starts, at = {}, [], 0
    for entry in entries:
        table[entry.key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": (at, at + entry.nbytes)}
        if entry.encoding:
            table[entry.key] |= {"dtype": "U8", "shape": (-(-entry.numel // GROUP), row_bytes(entry.encoding))}
        starts.append(at)
        at += entry.nbytes
    text = json.dumps({"__metadata__": {"format": "pt", **mark}, **table}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {
        key: StoredTensor(file=file, offset=len(header) + start, dtype=dtype, shape=shape, encoding=encoding)
        for (key, dtype, shape, encoding), start in zip(entries, starts, strict=True)
    }


def make_index(tensors: Mapping[str, StoredTensor], mark: Mapping[str, str]) -> bytes:
    metadata = {**mark, "total_size": sum(tensor.nbytes for tensor in tensors.values())}
    weight_map = {key: tensors[key].file for key in sorted(tensors)}
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=1).encode() + b"\n"


def read_header(reader: FileReader, file: str, size: int) -> dict[str, StoredTensor]:
    """The tensors of anyone's safetensors file."""
    path, length = reader.describe(file), bytearray(8)
    reader.read_into(file, 0, memoryview(length))
    start = 8 + int.from_bytes(length, "little")
    if start > min(size, _LARGEST_HEADER):
        raise Damage(f"{path} is cut short, or is not a safetensors file (a Git LFS pointer, perhaps)")
    text, tensors = bytearray(start - 8), {}
    reader.read_into(file, 8, memoryview(text))
    try:
        for key, entry in json.loads(text).items():
            if key != "__metadata__":
                begin, end = entry["data_offsets"]
                tensors[key] = StoredTensor(file=file, offset=start + begin, dtype=entry["dtype"], shape=entry["shape"])
                if begin < 0 or end - begin != tensors[key].nbytes:
                    raise ValueError(f"the offsets of {key} do not fit its shape")
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError) as error:
        raise Damage(f"{path} has a header that Plait cannot read ({error!r})") from None
    if (needed := max((tensor.offset + tensor.nbytes for tensor in tensors.values()), default=0)) > size:
        raise Damage(f"{path} is cut short: it has {size} bytes of {needed}")
    return tensors
