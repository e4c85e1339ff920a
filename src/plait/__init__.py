"""Plait trains language models across GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from plait.errors import PlaitError

__all__ = ["Engine", "LiveBuffers", "PlaitError"]

if TYPE_CHECKING:
    from plait.checkpoint.flash.live import LiveBuffers
    from plait.train.engine import Engine
else:

    def __getattr__(name: str) -> object:
        """These import torch, which `plait --help` has no time for."""
        homes = {"Engine": "plait.train.engine", "LiveBuffers": "plait.checkpoint.flash.live"}
        if name not in homes:
            raise AttributeError(f"module 'plait' has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)
