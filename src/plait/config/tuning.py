"""The settings that train only a part of a model."""

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from plait.config.base import Settings


class TuningSettings(Settings):
    """LoRA and freezing."""

    lora_r: PositiveInt | None = None
    """Train a LoRA adapter of this rank, and leave the model's own weights as they are."""
    lora_alpha: PositiveFloat = 8.0
    """The adapter's output is multiplied by alpha / r."""
    use_rslora: bool = False
    """Multiply it by alpha / sqrt(r) instead."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    lora_target_modules: list[str] = Field(default_factory=list)
    """Linear layers to adapt: ends of names, regular expressions or all-linear (default: queries and values)."""
    lora_target_parameters: list[str] = Field(default_factory=list)
    """Matrices to adapt that are no linear layers, such as experts.gate_up_proj."""
    lora_modules_to_save: list[str] = Field(default_factory=list)
    """Modules to train in full, and to save with the adapter."""
    freeze: list[str] = Field(default_factory=list)
    """Tensors not to train: parts of their Hugging Face names, which may hold * and ?, or regular expressions."""

    @field_validator("lora_target_modules", "lora_target_parameters", "lora_modules_to_save", "freeze", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value
