"""Makers' figures for common GPUs."""

import re
from typing import NamedTuple

from plait.errors import PlaitError

GIB = 1 << 30


class Gpu(NamedTuple):
    flops: float  # Dense bf16, per second.
    memory: int  # In bytes. The driver shows a little less than the box does; this is its figure, rounded down.
    memory_speed: float  # Bytes per second.
    link_speed: float  # Bytes per second, one way, within a machine: NVLink if all its GPUs share it, or else PCIe.
    capability: tuple[int, int]  # CUDA's number for its generation.


# By words of the name that CUDA reports. The first match counts.
GPUS = {
    "B200": Gpu(2250e12, 178 * GIB, 8000e9, 900e9, (10, 0)),
    "H200 NVL": Gpu(835e12, 139 * GIB, 4800e9, 64e9, (9, 0)),
    "H200": Gpu(989e12, 139 * GIB, 4800e9, 450e9, (9, 0)),
    "H100 PCIe": Gpu(756e12, 79 * GIB, 2000e9, 64e9, (9, 0)),
    "H100 NVL": Gpu(835e12, 93 * GIB, 3900e9, 64e9, (9, 0)),
    "H100": Gpu(989e12, 79 * GIB, 3350e9, 450e9, (9, 0)),
    "A100 PCIe 40GB": Gpu(312e12, 39 * GIB, 1555e9, 32e9, (8, 0)),
    "A100 PCIe": Gpu(312e12, 79 * GIB, 1935e9, 32e9, (8, 0)),
    "A100 40GB": Gpu(312e12, 39 * GIB, 1555e9, 300e9, (8, 0)),
    "A100": Gpu(312e12, 79 * GIB, 2039e9, 300e9, (8, 0)),
    "L40S": Gpu(362e12, 44 * GIB, 864e9, 32e9, (8, 9)),
    "RTX 4090": Gpu(165e12, 23 * GIB, 1008e9, 32e9, (8, 9)),
}


def find_gpu(name: str) -> Gpu | None:
    def has(word: str) -> bool:  # An A1000 is no A100.
        return re.search(rf"{word}(?!\d)" if word[-1].isdigit() else word, name, re.IGNORECASE) is not None

    return next((gpu for key, gpu in GPUS.items() if all(map(has, key.split()))), None)


def check_fp8(gpu: str, capability: tuple[int, int]) -> None:
    if capability < (8, 9):
        raise PlaitError(f"{gpu} is older than Ada and Hopper, and has no fp8; leave --precision out")
