"""The settings of `plait verify`."""

from pathlib import Path

from pydantic import Field, PositiveInt

from plait.config.train import TrainConfig


class VerifySettings(TrainConfig):
    """Verifying."""

    model: str
    """A Hugging Face model's Hub id or folder. Only its config.json is read."""
    max_ranks: PositiveInt = 32
    """Lower dp and sharding until the layout takes at most this many processes."""
    data: list[str] = Field(default_factory=list)
    """Not read: the check makes its own. It is here so that any command of `plait train` will do."""
    output_dir: Path = Path()
    """Not touched, likewise."""
