"""Makers' figures for common GPUs."""

from typing import NamedTuple


class Gpu(NamedTuple):
    flops: float  # Dense bf16, per second.


# By a part of the name that CUDA reports. The first match counts.
GPUS = {
    "B200": Gpu(2250e12),
    "H200 NVL": Gpu(835e12),
    "H200": Gpu(989e12),
    "H100 PCIe": Gpu(756e12),
    "H100 NVL": Gpu(835e12),
    "H100": Gpu(989e12),
    "A100": Gpu(312e12),
    "L40S": Gpu(362e12),
    "RTX 4090": Gpu(165e12),
}


def find_gpu(name: str) -> Gpu | None:
    return next((gpu for key, gpu in GPUS.items() if key.lower() in name.lower()), None)
