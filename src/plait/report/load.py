"""The load of every expert in one step, as a heat map: a row for each layer, and a column for each expert."""

from typing import NamedTuple

import numpy as np

from plait.report.runs import Run

# From the idlest to the busiest, with the multiple of the layer's mean load at which each starts.
SHADES = {0: "#2f74d0", 0.25: "#72a9ea", 0.5: "#a9cdf5", 0.8: "#c9ced6", 1.25: "#f6d476", 2: "#e8730c", 4: "#d64545"}


class LoadMap(NamedTuple):
    run: int
    step: int
    layers: int
    experts: int
    paths: dict[str, str]  # The cells of each colour.


def load_map(number: int, run: Run) -> LoadMap | None:
    """Of the latest step whose counts were logged."""
    try:
        tokens = np.array(run.expert_counts["expert_tokens"], dtype=float)
        layers, experts = tokens.shape
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
    if not tokens.size or not np.isfinite(tokens).all():
        return None
    shades = np.digitize(tokens / tokens.mean(1, keepdims=True).clip(1e-30), list(SHADES)[1:])
    paths = {
        colour: "".join(f"M{expert} {layer}h1v1h-1z" for layer, expert in np.argwhere(shades == shade))
        for shade, colour in enumerate(SHADES.values())
    }
    return LoadMap(number, run.expert_counts["step"], layers, experts, paths)
