"""Whether overlapping the sharding collectives changes the result, and how much of their time it hides.

python benchmarks/overlap.py exact
python benchmarks/overlap.py hidden
"""

import argparse
import math
import re
import statistics
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from works import Work, llama, spread

from plait.model import decoder_module
from plait.parallel.group import Group
from plait.state.reducer import GradientReducer, Weight
from plait.train.loop import Loop

# Whether the link is slow, and whether to overlap. Each lasts two steps.
TURNS = [(False, False), (True, False), (True, True)]
FORWARD_SECONDS = 0.02  # Of a layer. Its backward pass takes twice that.


def exact() -> None:
    """Paddle's experiment: pp 4 x sharding 2 in bf16 for 100 steps, with overlap and without."""
    work = Work(llama(64, 8, 4, 2, 176, 256, tied=True), seq_len=32, batch=16, micro_batch=2)
    for vpp in (1, 2):
        flags = f"--pp 4 --sharding 2 --vpp {vpp} --precision bf16 --bucket-size 16384 --device cpu"
        on, off = ([record["loss"] for record in work.train(100, flags + more)] for more in ("", " --no-overlap"))
        difference = statistics.mean(abs(a - b) for a, b in zip(on, off, strict=True))
        print(f"vpp {vpp}: loss {on[0]:.4f} to {on[-1]:.4f}, mean difference {difference}", flush=True)


def sleep_for_matmuls(seconds_per_weight: float) -> None:
    """A tiny model that waits as long as a large one computes. So eight ranks can share two cores, and runs agree."""
    value_of, gradient_ready = GradientReducer.value_of, GradientReducer.gradient_ready

    def in_forward(reducer: GradientReducer, weight: Weight) -> Any:
        value = value_of(reducer, weight)
        if is_matrix(weight) and torch._C._current_graph_task_id() < 0:
            time.sleep(value.numel() * seconds_per_weight)
        return value

    def in_backward(reducer: GradientReducer, weight: Weight) -> None:
        if is_matrix(weight):
            time.sleep(2 * math.prod(weight.shape) * seconds_per_weight)
        gradient_ready(reducer, weight)

    def is_matrix(weight: Weight) -> bool:
        return weight.layer is not None and len(weight.shape) == 2

    GradientReducer.value_of, GradientReducer.gradient_ready = in_forward, in_backward


def take_turns(seconds_per_byte: float) -> None:
    """Go round `TURNS`, since the machine's speed wanders too much to compare separate runs."""
    delay, train_step = 0.0, Loop._step

    def step_in_turn(loop: Loop) -> Any:
        nonlocal delay
        is_slow, loop.state.reducer.enabled = TURNS[loop.state.step // 2 % len(TURNS)]
        delay = seconds_per_byte * is_slow
        return train_step(loop)

    def delayed(group: Group, whole: Any, collective: Any) -> Any:
        if group.size > 1:
            time.sleep(whole.nbytes / 2 * delay)
        return collective(group, whole)

    Loop._step = step_in_turn
    for name in ("reduce_scatter", "all_gather"):
        setattr(Group, name, lambda group, whole, real=getattr(Group, name): delayed(group, whole, real))  # noqa: B008


def delay_every_chunk() -> None:
    """As Paddle does: no bucket starts before its chunk's last backward pass has ended."""
    decoder_module.delayed_chunks = lambda stage, pp, vpp: range(pp * vpp)


def hidden(rounds: int, only: str, share: float) -> None:
    width, layers, mlp, micro_batches = 32, 16, 96, 8
    work = Work(llama(width, layers, 2, 2, mlp, 32, tied=False), seq_len=8, batch=2 * micro_batches, micro_batch=1)
    layer = width * (4 * width + 3 * mlp)
    sent = (4 + 2) * layers // 4 * layer / 2  # Half of a stage's fp32 gradients, and half of its bf16 weights.
    print(
        "| schedule | fast link, s | slow, no overlap | slow, overlap | traffic's share | hidden |\n" + "|---" * 6 + "|"
    )
    for name, flags, hooks in [
        ("1F1B", "", []),
        ("interleaved, vpp 2", "--vpp 2", []),
        ("interleaved, vpp 2, Paddle's way", "--vpp 2", [delay_every_chunk]),
        ("interleaved, vpp 4", "--vpp 4", []),
    ]:
        if not re.search(only, name):
            continue
        common = f"--pp 4 --sharding 2 --bucket-size {layer // 3} --precision bf16 --device cpu {flags}"

        def times(rounds: int, delay: float, common: str = common, hooks: Any = hooks) -> np.ndarray:
            """By round and turn. A turn's first step is dropped, as it may hold the gathers of the turn before."""
            waiting = [partial(sleep_for_matmuls, FORWARD_SECONDS / layer), partial(take_turns, delay)]
            records = work.train(2 * len(TURNS) * rounds, common, [*waiting, *hooks])
            return np.reshape([record["step_time"] for record in records[1::2]], (rounds, -1))

        fast, off, on = times(rounds, np.median(times(1, 0)) * share / (1 - share) / sent).T
        traffic = np.median(off - fast)
        medians = " | ".join(f"{np.median(seconds):.2f}" for seconds in (fast, off, on))
        shares = f"{traffic / np.median(off):.0%} | {spread((off - on) / traffic, '.0%')}"
        print(f"| {name} | {medians} | {shares} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=["exact", "hidden"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the schedules whose names match this")
    parser.add_argument("--share", type=float, default=0.3, help="of a step without overlap that the traffic takes")
    args = parser.parse_args()
    exact() if args.experiment == "exact" else hidden(args.rounds, args.only, args.share)
