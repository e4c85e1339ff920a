"""TensorBoard and Weights & Biases. They get a copy of metrics.jsonl, so training outlives any failure of theirs."""

import importlib.util
import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from plait.errors import Notify, PlaitError
from plait.monitor.metrics import Record, strict

_WANDB_PATIENCE = 60  # Seconds, for a login prompt and for the last uploads.


class _Tracker(Protocol):
    def log(self, step: int, when: float, scalars: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, run_folder: Path, settings: dict[str, Any], resumed_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event = event_pb2.Event
        self._writer = EventFileWriter(str(run_folder / "tensorboard"))
        # This makes TensorBoard forget the steps that an earlier process ran beyond the state that we resume.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(step=resumed_step + 1, wall_time=time.time(), session_log=start))

    def log(self, step: int, when: float, scalars: dict[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._writer.add_event(self._event(step=step, wall_time=when, summary={"value": values}))
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, run_folder: Path, settings: dict[str, Any], resumed_step: int) -> None:
        import wandb

        limits = {"login_timeout": _WANDB_PATIENCE, "finish_timeout": _WANDB_PATIENCE}
        self._run = wandb.init(
            id=_wandb_run_id(run_folder),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "plait"),
            name=os.environ.get("WANDB_NAME", run_folder.resolve().name),
            dir=run_folder,
            settings=wandb.Settings(console="off", **limits),
        )
        self._run.config.update(strict(settings), allow_val_change=True)
        # wandb's own step can only rise, so it would drop the steps that are run again after a crash.
        self._run.define_metric("step")
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, when: float, scalars: dict[str, float]) -> None:
        self._run.log({"step": step, **scalars})

    def close(self) -> None:
        self._run.finish()


def _wandb_run_id(run_folder: Path) -> str:
    path = run_folder / "wandb" / "run-id"
    if not path.exists() or not path.read_text().strip():
        path.parent.mkdir(exist_ok=True)
        path.write_text((os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)) + "\n")
    return path.read_text().strip()


# Each name is also that of the package, and of the extra that installs it.
_TRACKERS: dict[str, Callable[[Path, dict[str, Any], int], _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


class Trackers:
    """Each goes on with the run that it began in this folder. One that fails is reported once, and dropped."""

    def __init__(
        self, names: Sequence[str], run_folder: Path, settings: dict[str, Any], resumed_step: int, notify: Notify
    ) -> None:
        self._notify = notify
        self._open: dict[str, _Tracker] = {}
        for name in dict.fromkeys(names):
            with self._surviving(name):
                self._open[name] = _TRACKERS[name](run_folder, settings, resumed_step)

    def log(self, record: Record) -> None:
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                tracker.log(record["step"], record.get("time") or time.time(), _scalars(record))

    def close(self) -> None:
        for name in list(self._open):
            with self._surviving(name):
                self._open.pop(name).close()

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notify(f"{name} failed and is off until the next start; metrics.jsonl still has every step: {error}")
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close()


def check_installed(names: Sequence[str]) -> None:
    """Refuse, before any work is done, a tracker that cannot be opened."""
    for name in names:
        spec = importlib.util.find_spec(name)
        # A folder of logs named `wandb` or `tensorboard` in the working directory is found too, with no origin.
        if spec is None or spec.origin is None:
            raise PlaitError(f"--report-to {name} needs a package that is not installed; run `pip install {name}`")


def _scalars(record: Record) -> dict[str, float]:
    """A record's finite numbers, named so that trackers sort them into the groups train, eval and seconds."""
    record = strict(record)
    named = {f"seconds/{phase}": seconds for phase, seconds in record.get("seconds", {}).items()}
    for key, value in record.items():
        if key not in ("step", "time"):
            named[key.replace("_", "/", 1) if key.startswith("eval_") else f"train/{key}"] = value
    return {name: float(value) for name, value in named.items() if isinstance(value, int | float)}
