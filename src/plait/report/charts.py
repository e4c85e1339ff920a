"""Columns as SVG paths, in a square of 1,000 units that the page stretches to each chart's size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from plait.report.runs import Column, Run

SIZE = 1000
MOST_POINTS = 500  # Per line, however long the run.
MOST_DOTS = 60


class Measure(NamedTuple):
    field: str
    title: str
    unit: float = 1.0
    from_zero: bool = True  # If not, the axis fits the values, and is logarithmic when they range widely.
    dots: str = ""  # A second, sparser field.


MEASURES = (
    Measure("loss", "Loss", from_zero=False, dots="eval_loss"),
    Measure("grad_norm", "Gradient norm", from_zero=False),
    Measure("tokens_per_second", "Tokens per second"),
    Measure("peak_memory", "Peak memory (GiB)", unit=2**30),
    Measure("learning_rate", "Learning rate"),
    Measure("step_time", "Step time (s)", from_zero=False),
    Measure("mfu", "MFU (%)", unit=0.01),
    Measure("loss_scale", "Loss scale", from_zero=False),
)
EXPERT_MEASURES = (
    Measure("expert_load_max", "Busiest expert, over the mean load"),
    Measure("expert_load_min", "Idlest expert, over the mean load"),
    Measure("router_aux_loss", "Balancing term", from_zero=False),
)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    logarithmic: bool = False

    def place(self, values: ArrayLike) -> Column:
        scale = np.log if self.logarithmic else np.asarray
        return (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low)) * SIZE

    def labels(self) -> list[tuple[float, str]]:
        """Each tick's place in percent, and its text."""
        texts = [short(tick, digits=6) for tick in self.ticks]
        if any("e" in text for text in texts):  # One notation for the whole axis.
            texts = [_scientific(float(f"{tick:.6g}")) if tick else "0" for tick in self.ticks]
        return list(zip((self.place(self.ticks) * 100 / SIZE).round(2).tolist(), texts, strict=True))


class Curve(NamedTuple):
    """Groups of neighbouring steps. The extremes are kept, so that no spike is averaged away."""

    steps: Column
    means: Column
    lows: Column
    highs: Column


class Line(NamedTuple):
    path: str
    band: str
    dots: str
    readings: dict[str, list[list[float]]]  # For the pointer: [steps, values] of the line and of the dots.


class Chart(NamedTuple):
    title: str
    y: Axis
    lines: list[Line]  # One for each run.


def step_axis(runs: Sequence[Run]) -> Axis:
    last = max(float(np.nanmax(run.steps, initial=1)) for run in runs)
    return Axis(0, last, [tick for tick in _round_ticks(0, last) if tick <= last and tick == int(tick)])


def chart(measure: Measure, runs: Sequence[Run], x: Axis) -> Chart | None:
    """None if no run has this measure."""
    curves = [thin(run.steps, run.columns[measure.field] / measure.unit, MOST_POINTS) for run in runs]
    dotted = [thin(run.steps, run.columns.get(measure.dots, run.steps * np.nan), MOST_DOTS) for run in runs]
    extremes = np.concatenate([edge for curve in curves + dotted for edge in (curve.lows, curve.highs)])
    if not len(extremes):
        return None
    y = value_axis(float(extremes.min()), float(extremes.max()), measure.from_zero)
    lines = [_line(curve, dots, x, y) for curve, dots in zip(curves, dotted, strict=True)]
    return Chart(measure.title, y, lines)


def thin(steps: Column, values: Column, most: int) -> Curve:
    """Reduce a column to at most `most` points."""
    known = np.isfinite(values) & np.isfinite(steps)
    steps, values = steps[known], values[known]
    if len(steps) <= most:
        return Curve(steps, values, values, values)
    starts = np.arange(0, len(steps), math.ceil(len(steps) / most))
    counts = np.diff(starts, append=len(steps))
    middles, means = (np.add.reduceat(column, starts) / counts for column in (steps, values))
    return Curve(middles, means, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts))


def value_axis(low: float, high: float, from_zero: bool) -> Axis:
    if from_zero:
        low = min(low, 0.0)
    if low > 1e-30 and high > 10 * low:
        powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
        ticks = [first * 10.0**power for power in powers for first in ((1, 2, 5) if high < 300 * low else (1,))]
        low, high = low / 1.1, high * 1.1
        ticks = [tick for tick in ticks if low <= tick <= high]
        return Axis(low, high, ticks[:: math.ceil(len(ticks) / 7)], logarithmic=True)
    if high - low <= max(1e-4 * abs(high), 1e-30):  # A flat line.
        low, high = (low - abs(low) / 10, high + abs(high) / 10) if abs(high) > 1e-30 else (0, 1)
    ticks = _round_ticks(low, high)
    return Axis(ticks[0], ticks[-1], ticks)


def marks(steps: ArrayLike, x: Axis) -> list[float]:
    """Places in percent. Marks too close to tell apart become one, so that a save at every step stays cheap."""
    places = x.place(np.asarray(steps, dtype=float))
    places = places[(places >= 0) & (places <= SIZE)]
    _, firsts = np.unique(places // 5, return_index=True)
    return [round(float(place) * 100 / SIZE, 2) for place in places[firsts]]


def short(value: float, digits: int = 3) -> str:
    """Such as 0.0425, 3e-4, 12.5k and 1.2B."""
    rounded = float(f"{value:.{digits}g}")
    if rounded and not 1e-3 <= abs(rounded) < 1e15:
        return _scientific(rounded)
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(rounded) >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


def _scientific(value: float) -> str:
    return np.format_float_scientific(value, trim="-", exp_digits=1)


def _round_ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose the range."""
    rough = (high - low) / 6
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next((first * power for first in (1, 2, 5) if first * power >= rough), 10 * power)
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]


def _line(curve: Curve, dotted: Curve, x: Axis, y: Axis) -> Line:
    def points(steps: Column, values: Column) -> list[str]:
        return [f"{across:.1f} {SIZE - up:.0f}" for across, up in zip(x.place(steps), y.place(values), strict=True)]

    def readings(of: Curve) -> list[list[float]]:
        return [[round(step) for step in of.steps], [float(f"{value:.5g}") for value in of.means]]

    # A stroke of no length, `h0`, is drawn as its round cap: a dot, which stretching leaves round.
    path = f"M{','.join(points(curve.steps, curve.means))}h0" if len(curve.steps) else ""
    outline = points(curve.steps, curve.highs) + points(curve.steps, curve.lows)[::-1]
    band = f"M{','.join(outline)}z" if np.any(curve.highs > curve.lows) else ""
    dots = "".join(f"M{point}h0" for point in points(dotted.steps, dotted.means))
    return Line(path, band, dots, {"line": readings(curve), "dots": readings(dotted)})
