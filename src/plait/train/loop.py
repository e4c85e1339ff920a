"""The training loop of one rank."""

import math
import signal
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from plait.checkpoint.trainer_state import TrainerState
from plait.data.resume import resume_position
from plait.device.datasheets import find_gpu
from plait.errors import PlaitError
from plait.host.waiting import asked_to_stop
from plait.launch.launcher import stop_signals
from plait.launch.rendezvous import claim_device
from plait.monitor.metrics import Record
from plait.monitor.trace import COLLECTIVES, INNER, Trace
from plait.optim.adamw import Hyperparameters
from plait.optim.learning_rate import rate_factor
from plait.parallel.mesh import Mesh
from plait.plan.advice import explaining_out_of_memory
from plait.train.core import Core, Outcome, Saving
from plait.train.divergence import explaining_divergence
from plait.train.job import Job
from plait.train.loader import Batch, Feed
from plait.train.logger import Journal
from plait.train.model_files import model_files
from plait.train.self_checks import SelfChecks
from plait.train.trainee import Trainee, trainee_for


def train(job_json: Any) -> None:
    """Run a `Job` as one rank of the default process group."""
    job = Job.model_validate(job_json)
    config, device = job.config, claim_device(job.device, deterministic=job.config.deterministic)
    mesh = Mesh(job.layout, device, config.ddp_timeout)
    if len(set(mesh.control.gather_json(job.model.fingerprint + job.data.fingerprint))) > 1:
        raise PlaitError("the machines of this job see different models or data; give each the same files")
    if len(set(mesh.control.gather_json(job.micro_batch_size))) > 1:
        raise PlaitError("the machines of this job have room for different micro-batches; give --micro-batch-size")
    with explaining_out_of_memory(job), Journal(job, mesh.rank) as journal:
        if device.type == "cuda":
            taken = SelfChecks(mesh, journal.notice).of_run(job).taken()
            journal.event("fast_paths", paths=taken, text=" ".join(path for path in taken if taken[path]))
        with model_files(job, mesh.control, journal.notice) as files:
            saving = Saving(config, config.output_dir, job.model.fingerprint, files, journal.saved)
            trainee = trainee_for(job.model_folder)(job, mesh, saving, journal.notice)
        try:
            with explaining_divergence(trainee.core):
                Loop(job, trainee, journal, trainee.restore()).run()
        except BaseException:
            trainee.core.abandon()
            raise


class Loop:
    def __init__(self, job: Job, trainee: Trainee, journal: Journal, resumed: TrainerState | None) -> None:
        self.job, self.config, self.trainee, self.core, self.journal = job, job.config, trainee, trainee.core, journal
        config, mesh = self.config, self.core.mesh
        self.feed = Feed(job.data.train(), job.layout, mesh.rank, job.micro_batch_size)
        self.eval_feed = Feed(held, job.layout, mesh.rank, job.micro_batch_size) if (held := job.data.eval()) else None
        self.step = resumed.step if resumed else 0
        self.samples_seen = resume_position(config, job.data, resumed.trainer, journal.notice) if resumed else 0
        if config.max_steps:
            self.total_steps = config.max_steps
            self.total_samples = self.samples_seen + (config.max_steps - self.step) * config.global_batch_size
        else:
            self.total_samples = math.ceil(round(config.num_train_epochs * len(self.feed.samples), 6))
            self.total_steps = self.step + math.ceil(
                (self.total_samples - self.samples_seen) / config.global_batch_size
            )
        traced = config.profile_steps or ([self.step + 2, self.step + 9] if config.profile else None)
        self.trace = Trace(range(traced[0], traced[-1] + 1) if traced else range(0), mesh, self.core.timeline)
        self._state = {
            "model": job.model.model_dump(),
            "data": job.data.fingerprint,
            "settings": config.model_dump(mode="json"),
        }
        journal.begin(resumed, self.total_steps, rolled_back=bool(self.core.vault and self.core.vault.rolled_back))
        for change in _changes(resumed.trainer if resumed else {}, self._state):
            journal.notice(change)

    def run(self) -> None:
        last_step = min(self.total_steps, self.config.stop_at_step or self.total_steps)
        if self.step >= last_step:
            self.journal.notice("nothing is left to train; raise --max-steps or --num-train-epochs to go on")
        else:
            self._announce(last_step)
        signals = _catch_stop_signals(self.core)
        self._clock = time.perf_counter()
        while self.step < last_step:
            if self._train_step(signals).stop:
                self.journal.notice(f"asked to stop: saving step {self.step}")
                break
        self.core.finish()
        self._write_trace()
        self.journal.event("stop", step=self.step)

    def _announce(self, last_step: int) -> None:
        job, sequences, batch = self.job, len(self.feed.samples), self.config.global_batch_size
        self.journal.notice(
            f"training steps {self.step + 1} to {last_step} in {job.precision} on {job.device} "
            f"({job.layout.flags() or 'one rank'}); a step takes {batch} of the data's {sequences:,} sequences"
        )
        if sequences < batch:
            self.journal.notice("warning: the data is less than one batch; lower --global-batch-size or --seq-len")

    def _train_step(self, signals: list[int]) -> Outcome:
        config, core = self.config, self.core
        numbers = range(self.samples_seen, min(self.samples_seen + config.global_batch_size, self.total_samples))
        with core.timeline.span("data"):
            batch = self.feed.take(numbers)
        # Dividing by the whole step's count of targets makes every reduction a plain sum, whatever the layout.
        per_target, loss_scale = 1 / max(1, batch.targets), core.loss_scale.value
        loss = self.trainee.run(batch.micro_batches, per_target * loss_scale) * per_target
        rate = self._learning_rate()
        outcome = core.update(self._groups(rate), loss, config.max_grad_norm, stop=bool(signals))
        self.step, self.samples_seen = self.step + 1, numbers.stop
        record = self._record(batch, outcome, rate) | ({"loss_scale": loss_scale} if core.loss_scale.dynamic else {})
        self.journal.step(record)
        with core.timeline.span("save_wait"):
            core.end_step(record, self._state | {"samples_seen": self.samples_seen})
        if self.step + 1 == self.trace.steps.stop:
            self._write_trace()
        return outcome

    def _learning_rate(self) -> float:
        c = self.config
        shape = c.warmup_steps, c.decay_steps, c.min_lr_ratio
        return c.learning_rate * rate_factor(c.lr_scheduler_type, self.step, self.total_steps, *shape)

    def _groups(self, rate: float) -> list[tuple[Hyperparameters, list[str]]]:
        config, trained = self.config, self.core.adamw.names
        decayed = Hyperparameters(
            rate, (config.adam_beta1, config.adam_beta2), config.adam_epsilon, config.weight_decay
        )
        return [
            (decayed, [name for name in trained if name not in self.trainee.undecayed]),
            (decayed._replace(weight_decay=0.0), [name for name in trained if name in self.trainee.undecayed]),
        ]

    def _record(self, batch: Batch, outcome: Outcome, rate: float) -> Record:
        events, evaluation = self.core.timeline.drain(), {}
        seconds: dict[str, float] = defaultdict(float)
        self.trace.add(events)
        for event in events:
            if event.name not in COLLECTIVES and not event.name.startswith(INNER):
                seconds[_PHASES.get(event.name, event.name)] += event.seconds
        due = self.step == self.total_steps or (self.config.eval_steps and self.step % self.config.eval_steps == 0)
        if self.eval_feed and due and not outcome.stop:  # Whoever asked us to stop may not wait long.
            began = time.perf_counter()
            evaluation = self._evaluate(self.eval_feed)
            seconds["eval"] = time.perf_counter() - began
        began, self._clock = self._clock, time.perf_counter()
        step_time, peak = self._clock - began, _peak_flops(self.core.mesh)
        return {
            "step": self.step,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "learning_rate": rate,
            "tokens": batch.tokens,
            "target_tokens": batch.targets,
            "step_time": step_time,
            "tokens_per_second": batch.tokens / step_time,
            "mfu": batch.tokens * self.trainee.flops_per_token / step_time / peak if peak else None,
            "epoch": self.samples_seen / len(self.feed.samples),
            "peak_memory": outcome.peak_memory,
            "skipped": outcome.skipped,
            "time": time.time(),
            "seconds": dict(seconds),
        } | evaluation

    def _evaluate(self, feed: Feed) -> Record:
        mesh, count, size = self.core.mesh, len(feed.samples), self.config.global_batch_size
        total, targets = torch.zeros((), dtype=torch.float64, device=mesh.device), 0
        for start in range(0, count, size):
            batch = feed.take(range(start, min(start + size, count)))
            total += self.trainee.run(batch.micro_batches, None)
            targets += batch.targets
        loss = mesh.world.all_reduce(total) / max(1, targets)
        result = {"eval_loss": loss.item(), "eval_perplexity": loss.exp().item()}
        self.trace.add(event for event in self.core.timeline.drain() if event.name in COLLECTIVES)
        return result

    def _write_trace(self) -> None:
        try:
            self.trace.write(self.journal.folder / "trace.json")
        except OSError as error:
            self.journal.notice(f"could not write the trace: {error}")


# Settings that say where things are, or that a checkpoint makes needless.
_NOT_NEWS = ("model", "chat_template", "output_dir", "resume_from", "stop_at_step", "restart_epoch")
_PHASES = {"weight_grad": "backward"} | {
    f"{verb}_{thing}": "pipeline_wait" for verb in ("send", "recv") for thing in ("activation", "gradient")
}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for name, old in before.get("settings", {}).items():
        if (new := now["settings"].get(name, old)) != old and name not in _NOT_NEWS:
            yield f"{name} has changed from {'unset' if old is None else old} to {'unset' if new is None else new}"


def _peak_flops(mesh: Mesh) -> float | None:
    gpu = find_gpu(torch.cuda.get_device_name(mesh.device)) if mesh.device.type == "cuda" else None
    return gpu.flops * mesh.world.size if gpu else None


def _catch_stop_signals(core: Core) -> list[int]:
    """The request travels with the gradient norm, so that all ranks stop after the same step."""
    received: list[int] = []
    asked_to_stop.clear()
    vault_if_alive = weakref.ref(core.vault) if core.vault else lambda: None

    def receive(number: int, _frame: object) -> None:
        received.append(number)
        if vault := vault_if_alive():  # In a thread, since the interrupted code may hold a lock that this needs.
            threading.Thread(target=vault.hurry, daemon=True).start()

    # The handlers stay: a signal that comes once the last step is saved is no reason to fail.
    for number in stop_signals():
        signal.signal(number, receive)
    return received
