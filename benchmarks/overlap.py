"""Whether overlapping the sharding collectives changes the result, and how much of their time it hides.

python benchmarks/overlap.py exact
python benchmarks/overlap.py hidden
"""

import argparse
import os
import statistics
import time
from functools import partial
from typing import Any

import numpy as np
from works import Work, llama, spread

from plait.model import decoder_module
from plait.parallel.group import Group
from plait.state.reducer import GradientReducer
from plait.train.loop import Loop

# Whether the link is slow, and whether to overlap. Each lasts two steps.
TURNS = [(False, False), (True, False), (True, True)]


def exact() -> None:
    """Paddle's experiment: pp 4 x sharding 2 in bf16 for 100 steps, with overlap and without."""
    work = Work(llama(64, 8, 4, 2, 176, 256, tied=True), seq_len=32, batch=16, micro_batch=2)
    for vpp in (1, 2):
        flags = f"--pp 4 --sharding 2 --vpp {vpp} --precision bf16 --bucket-size 16384 --device cpu"
        on, off = ([record["loss"] for record in work.train(100, flags + more)] for more in ("", " --no-overlap"))
        difference = statistics.mean(abs(a - b) for a, b in zip(on, off, strict=True))
        print(f"vpp {vpp}: loss {on[0]:.4f} to {on[-1]:.4f}, mean difference {difference}", flush=True)


def pin_stages_to_cores() -> None:
    """A stage's replicas work in step, so sharing a core slows them evenly, and no stage gains from another's wait."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(os.environ["RANK"]) // 2 % len(cores)]})


def take_turns(seconds_per_byte: float) -> None:
    """Go round `TURNS`, since the machine's speed wanders too much to compare separate runs."""
    delay, train_step = 0.0, Loop._step

    def step_in_turn(loop: Loop) -> Any:
        nonlocal delay
        is_slow, loop.state.reducer.enabled = TURNS[loop.state.step // 2 % len(TURNS)]
        delay = seconds_per_byte * is_slow
        return train_step(loop)

    def delayed(group: Group, whole: Any, collective: Any) -> Any:
        if group.size > 1 and whole.numel() > 1000:
            time.sleep(whole.nbytes / 2 * delay)
        return collective(group, whole)

    Loop._step = step_in_turn
    for name in ("reduce_scatter", "all_gather"):
        setattr(Group, name, lambda group, whole, real=getattr(Group, name): delayed(group, whole, real))  # noqa: B008


def delay_as_paddle_does() -> None:
    """Stage s starts a chunk's buckets s backward steps after its last one, and none sooner."""
    decoder_module.build_schedule = partial(decoder_module.build_schedule, delay_reduce=True)
    GradientReducer.gradient_ready = lambda *_: None


def hidden(rounds: int, only: str) -> None:
    hidden_size, layers, mlp, vocab = 256, 16, 704, 256
    work = Work(llama(hidden_size, layers, 4, 4, mlp, vocab, tied=False), seq_len=128, batch=8, micro_batch=1)
    stage_parameters = layers // 2 * hidden_size * (4 * hidden_size + 3 * mlp) + vocab * hidden_size
    sent = 4 * stage_parameters  # Half of its fp32 gradients, and half of its fp32 weights.
    print(
        "| schedule | fast link, s | slow, no overlap | slow, overlap | traffic's share | hidden |\n" + "|---" * 6 + "|"
    )
    for name, flags, hooks in [
        ("1F1B", "", []),
        ("zero-bubble", "--schedule zero-bubble", []),
        ("interleaved, vpp 2", "--vpp 2", []),
        ("interleaved, vpp 4", "--vpp 4", []),
        ("interleaved, vpp 4, Paddle's delay", "--vpp 4", [delay_as_paddle_does]),
    ]:
        if only not in name:
            continue
        common = f"--pp 2 --sharding 2 --bucket-size 262144 --device cpu {flags} "

        def times(rounds: int, delay: float, common: str = common, hooks: Any = hooks) -> np.ndarray:
            """By round and turn. A turn's first step is dropped, as it may hold the gathers of the turn before."""
            steps = 2 * len(TURNS) * rounds
            records = work.train(steps, common, [pin_stages_to_cores, partial(take_turns, delay), *hooks])
            return np.reshape([record["step_time"] for record in records[1::2]], (rounds, -1))

        fast, off, on = times(rounds, np.median(times(2, 0)) / 2 / sent).T
        traffic = np.median(off - fast)
        medians = " | ".join(f"{np.median(seconds):.2f}" for seconds in (fast, off, on))
        shares = f"{traffic / np.median(off):.0%} | {spread((off - on) / traffic, '.0%')}"
        print(f"| {name} | {medians} | {shares} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=["exact", "hidden"])
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--only", default="", help="run the schedules whose names hold this")
    args = parser.parse_args()
    exact() if args.experiment == "exact" else hidden(args.rounds, args.only)
