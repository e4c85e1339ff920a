"""SIGKILL a run again and again, and check that it ends bit-identical to one that was left alone.

python benchmarks/chaos.py --kills 100
python benchmarks/chaos.py --kills 20 --flags='--sharding-stage 3 --bucket-size 8192'
python benchmarks/chaos.py --kills 20 --flags='--lora-r 4 --lora-target-modules all-linear'
"""

import argparse
import collections
import contextlib
import json
import os
import random
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from plait.checkpoint.saving import save
from plait.cli.main import main as plait
from plait.layout.specs import tensors_of
from plait.model.families import read_architecture
from plait.monitor.metrics import read_metrics
from plait.snapshot.manager import CheckpointManager
from plait.snapshot.saver import client, copier
from plait.snapshot.shm_directory import ShmDirectory
from plait.train import loop

RANKS = 4
VICTIMS = ("a trainer", "a saver", "everything")
MOMENTS = ("copy", "write", "any")
MODEL = {
    "model_type": "llama",
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 53,
    "vocab_size": 101,
    "tie_word_embeddings": True,
}
FLAGS = (
    "--device cpu --pp 2 --sharding 2 --seq-len 32 --global-batch-size 4 --micro-batch-size 1 "
    "--max-steps 1000000 --learning-rate 1e-3 --lr-scheduler-type constant --ema-decay 0.9"
)
SAVING = "--flash-steps 1 --save-steps 3 --save-total-limit 2"


@dataclass
class Kill:
    victim: str
    during: str  # What the victim's saver was in fact doing.
    finished: int  # The last step that had ended by then.
    resumed: int | None = None  # Where the next job to get that far began.


def survive(folder: Path, kills: int, seed: int, flags: str = "") -> tuple[list[Kill], int]:
    """Raises if the run does not end as the unbroken one does. Returns the kills, and the number of steps."""
    rng, log = random.Random(seed), []
    _write_model(folder, seed)
    rows = ({"input_ids": rng.choices(range(101), k=rng.randint(5, 32))} for _ in range(500))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run = folder / "broken"
    # Each nine kills meet each victim at each moment once; each three, each victim and each moment.
    plans = [(VICTIMS[n % 3], MOMENTS[(n + n // 3) % 3]) for n in range(kills)]
    for victim, moment in plans:
        with _job(folder, run, f"{flags} {SAVING}", log) as (signs, job):
            during = _strike(signs, job, victim, moment, rng)
        if job.result() == 0:
            raise AssertionError(f"the job took no notice of the loss of {victim}")
        log.append(Kill(victim, during, max(_last_step(run), _unresumed(log))))
        print(f"kill {len(log)}: {victim}, {during}, after step {log[-1].finished}", flush=True)
    steps = _last_step(run) + 3
    with _job(folder, run, f"{flags} {SAVING} --stop-at-step {steps}", log) as (_, last):
        assert last.result() == 0
    assert _train(folder, folder / "unbroken", f"{flags} --stop-at-step {steps}") == 0
    assert not ShmDirectory.of(run).exists(), "a clean exit left snapshots in RAM"
    assert _history(run) == _history(folder / "unbroken"), "the metrics differ"
    torch.testing.assert_close(_tensors(run, steps), _tensors(folder / "unbroken", steps), rtol=0, atol=0)
    return log, steps


def _write_model(folder: Path, seed: int) -> None:
    specs, generator = tensors_of(read_architecture(MODEL).parameter_specs()), torch.Generator().manual_seed(seed)
    weights = {
        name: torch.randn(it.shape, generator=generator) / 20 + (len(it.shape) == 1) for name, it in specs.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(MODEL))


def _strike(signs: Path, job: Future[int], victim: str, moment: str, rng: random.Random) -> str:
    def wait_for(sign: str) -> None:
        deadline = time.monotonic() + 300
        while not (signs / sign).exists():
            assert not job.done(), "the job ended before anyone had killed it"
            assert time.monotonic() < deadline, f"the job never got to {sign}"
            time.sleep(0.001)

    rank = rng.randrange(RANKS)
    for other in range(RANKS):
        wait_for(f"pids-{other}")
    if moment != "any" or rng.random() < 0.7:  # The others strike while it resumes.
        wait_for("started")
        time.sleep(rng.uniform(0, 1))
    if moment != "any":
        wait_for(f"{moment}-{rank}")
    time.sleep(rng.uniform(0, {"copy": 0.015, "write": 0.2, "any": 0.3}[moment]))
    trainers, savers = zip(*(json.loads((signs / f"pids-{r}").read_text()) for r in range(RANKS)), strict=True)
    doing = [task for task in ("copy", "write") if (signs / f"{task}-{rank}").exists()]
    during = " and ".join(doing) or ("idle" if (signs / "started").exists() else "start-up")
    for pid in {"a trainer": [trainers[rank]], "a saver": [savers[rank]], "everything": savers + trainers}[victim]:
        with contextlib.suppress(ProcessLookupError):  # The launcher may be quicker.
            os.kill(pid, signal.SIGKILL)
    return during


@contextlib.contextmanager
def _job(folder: Path, run: Path, flags: str, log: list[Kill]) -> Iterator[tuple[Path, Future[int]]]:
    """The launcher runs in this process, so that each job's ranks fork from the same warm server."""
    signs = Path(tempfile.mkdtemp(dir=folder))
    with mock.patch.object(loop, "train", partial(_train_slowly, signs)), ThreadPoolExecutor(1) as pool:
        job = pool.submit(_train, folder, run, flags)
        try:
            yield signs, job
        except BaseException:
            (signs / "give-up").touch()
            raise
    if (signs / "started").exists():
        for kill in log:
            kill.resumed = int((signs / "started").read_text()) if kill.resumed is None else kill.resumed


def _train(folder: Path, run: Path, flags: str) -> int:
    return plait(["train", *map(str, ("--model", folder, "--data", folder / "rows.jsonl", "--output-dir", run)),
                  *shlex.split(f"{FLAGS} {flags}")])  # fmt: skip


def _train_slowly(signs: Path, job: Any) -> None:
    """In each rank, and so in its saver: draw the copy and the write out, and leave signs of what is going on."""
    rank = os.environ["RANK"]

    def leave(sign: str, text: str = "") -> None:
        (signs / f".{sign}-{rank}").write_text(text)
        (signs / f".{sign}-{rank}").rename(signs / sign)

    def signed(task: str, function: Callable[..., Any], pause: float) -> Callable[..., Any]:
        def slowed(*arguments: Any) -> Any:
            assert not (signs / "give-up").exists()
            leave(f"{task}-{rank}")
            time.sleep(pause)
            result = function(*arguments)
            time.sleep(pause)
            (signs / f"{task}-{rank}").unlink()
            return result

        return slowed

    def start_saver(*files: int, fork: bool) -> int:
        saver = real_start_saver(*files, fork=fork)
        leave(f"pids-{rank}", json.dumps([os.getpid(), saver]))
        return saver

    real_start_saver, start, copy_piece = client.start_saver, CheckpointManager.start, copier.copy_piece
    client.start_saver = start_saver
    CheckpointManager.start = lambda manager, step: (start(manager, step), leave("started", str(step)))
    copier.PIECE_BYTES = 8192
    copier.copy_piece = lambda source, target: (copy_piece(source, target), time.sleep(0.001))
    copier.Copier.copy = signed("copy", copier.Copier.copy, 0.002)
    save.write_files = signed("write", save.write_files, 0.1)
    loop.train(job)


def _unresumed(log: list[Kill]) -> int:
    """A job that is killed as it starts may have cut its metrics back already."""
    return max((kill.finished for kill in log if kill.resumed is None), default=0)


def _last_step(run: Path) -> int:
    return len(_history(run)) if (run / "metrics.jsonl").exists() else 0


def _history(run: Path) -> list[tuple[int, float, float]]:
    return [(record["step"], record["loss"], record["grad_norm"]) for record in read_metrics(run)]


def _tensors(run: Path, step: int) -> dict[str, torch.Tensor]:
    files = (run / f"checkpoint-{step}").glob("*.safetensors")
    tensors = {f"{file.name.partition('-')[0]}:{name}": it for file in files for name, it in load_file(file).items()}
    stems = {key.partition(":")[0].partition(".")[0].removeprefix("adapter_") for key in tensors}
    assert stems == {"model", "optimizer", "ema"}
    return tensors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flags", default="", help="more flags of plait train")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PLAIT_CACHE=f"{folder}/cache"):
        log, steps = survive(Path(folder), args.kills, args.seed, args.flags)
    redone = collections.defaultdict(list)
    for kill in log:
        redone[kill.victim, kill.during].append(kill.finished - kill.resumed)
    print("\n| killed | during | kills | finished steps redone, most |\n" + "|---" * 4 + "|")
    for (victim, during), counts in sorted(redone.items()):
        print(f"| {victim} | {during} | {len(counts)} | {max(counts)} |")
    print(f"After {steps} steps the weights, moments, EMA and metrics are bit-identical to the unbroken run's.")
    return int(any(not 0 <= count <= 1 for counts in redone.values() for count in counts))


if __name__ == "__main__":
    sys.exit(main())
