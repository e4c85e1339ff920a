"""What tells one GPU and its software from another: the key of remembered self-checks, and a bug report's heading."""

import ctypes
import os
import shutil
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
import xxhash


def describe(device: torch.device) -> dict[str, str]:
    card = torch.cuda.get_device_properties(device)
    return {
        "card": f"{card.name}, sm_{card.major}{card.minor}",
        "uuid": str(card.uuid),
        "driver": _driver_version(),
        "torch": str(torch.__version__),
        "CUDA": str(torch.version.cuda),
        "cuDNN": str(_cudnn_version()),
        "Triton": next((it.version for it in metadata.distributions(name="triton")), "missing"),
        "C compiler": shutil.which(os.environ.get("CC", "gcc")) or "missing",
        "Plait": _source_digest(),
    }


def _driver_version() -> str:
    """torch tells only the CUDA version that the driver supports, which many drivers share."""
    version = ctypes.create_string_buffer(80)
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "unknown"
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(version, len(version))
        nvml.nvmlShutdown()
    return version.value.decode() or "unknown"


def _cudnn_version() -> int | None:
    try:
        return torch.backends.cudnn.version()
    except RuntimeError:  # Another cuDNN on the library path. Its self-check will say what that costs.
        return None


@cache
def _source_digest() -> str:
    """Plait installs from a clone, so its version number does not change with its code."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))
