"""Sources in MXFP4 or fp8, which are read as if their files held bf16."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.checkpoint.format.blocks import FileReader
from plait.checkpoint.format.manifest import StoredTensor
from plait.checkpoint.format.tensor_file import bytes_of
from plait.checkpoint.loading.read import read_range
from plait.errors import PlaitError
from plait.storage.store import LocalStore

_KEY = "quantization_config"
_METHODS = ("mxfp4", "fp8")
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Of the codes 0 to 7 in fp4 (E2M1). Then come their negatives.
_GROUP = 32  # MXFP4 values that share an exponent. They take half as many bytes.


def quantization(config: Mapping[str, Any]) -> Any:
    """The model's `quantization_config`, if it has one. A vision model may keep it with its text model's config."""
    text = config.get("text_config")
    return config.get(_KEY) or (text.get(_KEY) if isinstance(text, dict) else None)


def check_quantization(config: Mapping[str, Any]) -> None:
    if (settings := quantization(config)) and not (isinstance(settings, dict) and _method(settings) in _METHODS):
        raise PlaitError(
            f"the model is quantized by {_method(settings)} ({_KEY}), and Plait reads only {' and '.join(_METHODS)}; "
            "give the unquantized model"
        )


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in config.items() if key != _KEY}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(text)
    return plain


class _Mxfp4(NamedTuple):
    """gpt-oss's experts. The bf16 tensor is [experts, inputs, outputs], but the codes run along the inputs."""

    codes: StoredTensor  # [experts, outputs, groups, 16], with the earlier value in each byte's low half.
    scales: StoredTensor  # [experts, outputs, groups]: a power of two, plus 127.

    @property
    def shape(self) -> tuple[int, ...]:
        experts, outputs, groups = self.scales.shape
        return experts, groups * _GROUP, outputs

    def fits(self) -> bool:
        is_bytes = self.codes.dtype == self.scales.dtype == "U8"
        return is_bytes and len(self.scales.shape) == 3 and self.codes.shape == (*self.scales.shape, _GROUP // 2)

    def rows(self, reader: FileReader, matrix: int, start: int, stop: int) -> Tensor:
        groups = slice(start // _GROUP, -(-stop // _GROUP))
        codes, scales = (_item(reader, it, matrix)[:, groups] for it in self)
        values = torch.tensor([*_MAGNITUDES, *(-it for it in _MAGNITUDES)], dtype=torch.bfloat16)
        decoded = values[torch.stack([codes & 15, codes >> 4], -1).flatten(2).int()]
        torch.ldexp(decoded, scales.int()[..., None] - 127, out=decoded)
        return decoded.flatten(1).T[start % _GROUP :][: stop - start]


class _Fp8(NamedTuple):
    """Matrices with a scale for each block. The last block of a row or a column may be short."""

    codes: StoredTensor
    scales: StoredTensor
    usual_block: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def grid(self) -> tuple[int, ...]:
        return self.scales.shape[-2:] if len(self.scales.shape) > 1 else (1, 1)

    @property
    def block(self) -> tuple[int, ...]:
        """The config's, if the scales bear it out. Some models have one scale for a whole matrix, or for each row."""
        sizes = self.shape[-2:]
        if tuple(-(-size // block) for size, block in zip(sizes, self.usual_block, strict=False)) == self.grid:
            return self.usual_block
        return tuple(size // count for size, count in zip(sizes, self.grid, strict=True) if count and not size % count)

    def fits(self) -> bool:
        is_whole = len(self.shape) > 1 and self.scales.numel == math.prod((*self.shape[:-2], *self.grid))
        are_numbers = self.codes.dtype.startswith("F8") and self.scales.dtype in ("F32", "BF16", "F16", "U8")
        return is_whole and are_numbers and len(self.block) == 2

    def rows(self, reader: FileReader, matrix: int, start: int, stop: int) -> Tensor:
        (rows, columns), (height, width), count = self.shape[-2:], self.block, math.prod(self.grid)
        codes = read_range(reader, self.codes, (matrix * rows + start) * columns, (matrix * rows + stop) * columns)
        scales = read_range(reader, self.scales, matrix * count, (matrix + 1) * count).view(self.grid)
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        each = scales[torch.arange(start, stop) // height].repeat_interleave(width, 1)[:, :columns]
        return codes.view(-1, columns).float().mul_(each).bfloat16()


class DequantizingReader(FileReader):
    """Shows each quantized tensor as a file of bf16 values, and decodes only the rows that are read."""

    def __init__(self, folder: Path, stored: Mapping[str, StoredTensor], settings: Mapping[str, Any]) -> None:
        super().__init__(LocalStore(folder), "")
        self.tensors = dict(stored)  # As the unquantized model would have them.
        self._decoded: dict[str, _Mxfp4 | _Fp8] = {}
        block = _block_size(settings)
        for key, tensor in stored.items():
            name = key.removesuffix("_blocks")
            if key != name and f"{name}_scales" in stored:
                self._add(name, _Mxfp4(self.tensors.pop(key), self.tensors.pop(f"{name}_scales")))
            elif f"{key}_scale_inv" in stored:
                self._add(key, _Fp8(tensor, self.tensors.pop(f"{key}_scale_inv"), block))
            elif key.endswith("activation_scale"):  # It serves only matmuls in fp8.
                del self.tensors[key]
        if lone := [key for key, tensor in self.tensors.items() if tensor.dtype.startswith("F8")]:
            raise PlaitError(
                f"{lone[0]} in {folder} is in fp8, but has no scales beside it; give the unquantized model"
            )

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        if (tensor := self._decoded.get(name)) is None:
            return super().read_into(name, offset, out)
        rows, row_bytes = tensor.shape[-2], 2 * tensor.shape[-1]
        while out:
            (matrix, start), skipped = divmod(offset // row_bytes, rows), offset % row_bytes
            stop = min(rows, start + -(-(skipped + len(out)) // row_bytes))
            data = bytes_of(tensor.rows(self, matrix, start, stop).contiguous().view(-1))[skipped:][: len(out)]
            out[: len(data)] = data
            offset, out = offset + len(data), out[len(data) :]

    def _add(self, key: str, tensor: _Mxfp4 | _Fp8) -> None:
        if not tensor.fits():
            codes, scales = (f"{it.dtype} {list(it.shape)}" for it in (tensor.codes, tensor.scales))
            raise PlaitError(
                f"{key} in {self.store.location} is quantized in a way that Plait does not know ({codes} with scales "
                f"{scales}); give the unquantized model"
            )
        self._decoded[file := f"{tensor.codes.file}:{key}"] = tensor
        self.tensors[key] = StoredTensor(file=file, offset=0, dtype="BF16", shape=tensor.shape)


def _method(settings: Any) -> Any:
    return settings.get("quant_method", "an unnamed method") if isinstance(settings, dict) else settings


def _block_size(settings: Mapping[str, Any]) -> tuple[int, ...]:
    block = settings.get("weight_block_size", [128, 128])
    return tuple(block) if isinstance(block, list) and all(type(it) is int and it > 0 for it in block) else ()


def _item(reader: FileReader, stored: StoredTensor, index: int) -> Tensor:
    """`tensor[index]`."""
    size = math.prod(stored.shape[1:])
    return read_range(reader, stored, index * size, (index + 1) * size).view(stored.shape[1:])
