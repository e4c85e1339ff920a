"""The two ways in which a checkpoint fails, which call for opposite answers."""

from plait.errors import PlaitError


class Damage(PlaitError):
    """The stored bytes are wrong or gone. An older checkpoint may still serve."""


class StoreError(PlaitError):
    """The store did not do what was asked. That says nothing about the checkpoint, so nothing falls back."""
