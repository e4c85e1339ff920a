"""A run's records, read into columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.errors import PlaitError
from plait.monitor.metrics import METRICS_FILE, RECORDS_FORMAT, Record, read_events, stream_metrics

Column = NDArray[np.float64]

_FIELDS = (
    *("step", "loss", "eval_loss", "grad_norm", "learning_rate", "loss_scale", "skipped"),
    *("tokens", "tokens_per_second", "step_time", "mfu", "peak_memory"),
    *("expert_load_max", "expert_load_min", "router_aux_loss"),
)
_BATCH = 512  # Records held as dicts at once. A million would take gigabytes.


@dataclass(frozen=True)
class Run:
    name: str
    columns: dict[str, Column]  # A value for each step, NaN where its record has none.
    phases: dict[str, Column]  # Likewise, in seconds.
    expert_counts: Record  # The latest record that has every expert's tokens, or else an empty one.
    events: list[Record]

    @property
    def steps(self) -> Column:
        return self.columns["step"]

    @property
    def starts(self) -> list[Record]:
        return [event for event in self.events if event["kind"] == "start"]

    @property
    def settings(self) -> dict[str, Any]:
        """As of the latest start."""
        settings = self.starts[-1].get("settings") if self.starts else None
        return settings if isinstance(settings, dict) else {}

    def steps_of(self, kind: str) -> list[float]:
        return [step_of(event) for event in self.events if event["kind"] == kind]

    def finite(self, field: str) -> Column:
        return self.columns[field][np.isfinite(self.columns[field])]

    def steps_by_layout(self) -> dict[str, NDArray[np.bool_]]:
        """Which steps ran on each layout. A step that was run twice belongs to the later start."""
        names = [describe_layout(start.get("layout")) for start in self.starts] or [""]
        layouts = list(dict.fromkeys(names))
        owner = np.zeros(len(self.steps), dtype=np.int32)
        for start, name in zip(self.starts, names, strict=False):
            owner[np.searchsorted(self.steps, step_of(start), side="right") :] = layouts.index(name)
        return {name: owner == index for index, name in enumerate(layouts) if index in owner}


def load_runs(paths: Sequence[Path]) -> list[Run]:
    """Each path is a run's folder or its metrics.jsonl. Names take as much of the path as tells the runs apart."""
    folders = {}
    for path in paths:
        folder = path.parent if path.name == METRICS_FILE else path
        folders[folder.resolve()] = folder
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [_load(given, str(Path(*folder.parts[-depth:]))) for folder, given in folders.items()]


def step_of(event: Record) -> float:
    return number(event.get("step"), default=0.0)


def number(value: Any, default: float = math.nan) -> float:
    """The value if it is a number that a chart can hold."""
    return float(value) if isinstance(value, int | float) and -1e100 < value < 1e100 else default


def describe_layout(layout: Any) -> str:
    """A start event gives its layout as flags, of which one process needs none."""
    return "" if layout is None else str(layout) or "one process"


def _load(folder: Path, name: str) -> Run:
    try:
        if not (folder / METRICS_FILE).is_file():
            raise PlaitError(f"{folder} holds no {METRICS_FILE}; give a folder that was `plait train`'s --output-dir")
        run = Run(name, *_read_columns(folder), read_events(folder))
    except OSError as error:
        raise PlaitError(f"cannot read the run in {folder}: {error}") from None
    if any(number(start.get("format")) > RECORDS_FORMAT for start in run.starts):
        raise PlaitError(f"the run in {folder} was recorded by a newer Plait; upgrade this one")
    return run


def _read_columns(folder: Path) -> tuple[dict[str, Column], dict[str, Column], Record]:
    records = stream_metrics(folder)
    fields: list[dict[str, Column]] = []
    phases: list[dict[str, Column]] = []
    expert_counts: Record = {}
    while batch := list(islice(records, _BATCH)):
        seconds: list[Record] = [row["seconds"] if isinstance(row.get("seconds"), dict) else {} for row in batch]
        fields.append({field: _column(batch, field) for field in _FIELDS})
        phases.append({phase: _column(seconds, phase) for phase in {key: None for row in seconds for key in row}})
        expert_counts = next((row for row in reversed(batch) if "expert_tokens" in row), expert_counts)
    if not fields:
        raise PlaitError(f"{folder / METRICS_FILE} holds no step yet; try again when the run has finished one")
    lengths = [len(batch["step"]) for batch in fields]
    return _join(fields, lengths), _join(phases, lengths), expert_counts


def _column(rows: list[Record], key: str) -> Column:
    values = [row.get(key) for row in rows]
    try:
        column = np.fromiter(values, np.float64, len(values))  # None becomes NaN.
    except (TypeError, ValueError, OverflowError):
        column = np.array([number(value) for value in values])
    return np.where(np.abs(column) < 1e100, column, np.nan)


def _join(batches: list[dict[str, Column]], lengths: list[int]) -> dict[str, Column]:
    keys = dict.fromkeys(key for batch in batches for key in batch)
    sized = list(zip(batches, lengths, strict=True))
    return {
        key: np.concatenate([batch.pop(key) if key in batch else np.full(length, np.nan) for batch, length in sized])
        for key in keys
    }
