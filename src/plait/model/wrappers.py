"""Models that the decoder trains under another name: text models inside vision models, and Kimi K2."""

from collections.abc import Mapping
from typing import Any

# Where files keep a text model's tensors. The decoder's own names start with the first.
PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "model.text_model.")


def saved_prefixes(resolved: Mapping[str, Any]) -> tuple[str, str]:
    """Under which `save_pretrained` stores the text model, and its head."""
    return "model.", ""
