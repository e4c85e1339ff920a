"""Plait trains language models across GPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from plait.errors import PlaitError

__all__ = ["Engine", "LiveBuffers", "PlaitError"]

if TYPE_CHECKING:
    from plait.engine.engine import Engine
    from plait.snapshot.live import LiveBuffers
else:

    def __getattr__(name: str) -> object:
        """These import torch, which `plait --help` has no time for."""
        homes = {"Engine": "plait.engine.engine", "LiveBuffers": "plait.snapshot.live"}
        if name not in homes:
            raise AttributeError(f"module 'plait' has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)
