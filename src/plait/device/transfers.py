"""Copies between the host and a GPU that do not make the host wait."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """From ordinary memory, a copy would wait for all the work that is queued on the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """A contiguous copy on the host. From a GPU, read it only after the next wait for the current stream."""
    return tensor.detach().contiguous().to("cpu", non_blocking=tensor.is_cuda, copy=True)
