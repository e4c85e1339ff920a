"""How often to take a snapshot in RAM, and what to average."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from plait.checkpoint.settings import SaveSettings
from plait.settings import flag_of


class FlashSettings(SaveSettings):
    """Snapshots and EMA."""

    flash_steps: NonNegativeInt = 0
    """Keep a snapshot in RAM every this many steps. It outlives the job's processes, but not the machine."""
    save_timeout: PositiveFloat = 3600.0
    """Seconds that one checkpoint may take to write in the background, and that a saver may outlive its trainer."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep an exponential moving average of the weights, which retains this share of itself at each update."""
    ema_steps: PositiveInt = 1
    """Update the average every this many steps."""
    ema_max_loss: float | None = None
    """Leave a step out of the average if its loss is above this."""

    @model_validator(mode="after")
    def _ema_needs_a_decay(self) -> Self:
        for name in ("ema_steps", "ema_max_loss"):
            if self.ema_decay is None and getattr(self, name) != FlashSettings.model_fields[name].default:
                raise ValueError(f"{flag_of(name)} has no effect without --ema-decay; add that, such as 0.999")
        return self
