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

from works import Work, llama

from plait.optim.overlap import Overlap
from plait.parallel.group import Group
from plait.train import trainee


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


def slow_the_link(seconds_per_byte: float) -> None:
    """A delaying wrapper: each bucket's collective first sleeps in proportion to the bytes that it sends."""

    def delayed(group: Group, whole: Any, collective: Any) -> Any:
        if group.size > 1 and whole.numel() > 1000:
            time.sleep(whole.nbytes / 2 * seconds_per_byte)
        return collective(group, whole)

    for name in ("reduce_scatter", "all_gather"):
        setattr(Group, name, lambda group, whole, real=getattr(Group, name): delayed(group, whole, real))  # noqa: B008


def delay_as_paddle_does() -> None:
    """Stage s starts a chunk's buckets s backward steps after its last one, and none sooner."""
    trainee.build_schedule = partial(trainee.build_schedule, delay_reduce=True)
    Overlap.landed = lambda *_: None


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

        def times(more: str, delay: float, common: str = common, hooks: Any = hooks) -> list[float]:
            records = work.train(6, common + more, [pin_stages_to_cores, partial(slow_the_link, delay), *hooks])
            return [record["step_time"] for record in records[2:]]

        fast, exposed, overlapped = [], [], []
        for _ in range(rounds):
            fast += times("--no-overlap", 0)
            delay = statistics.median(fast) / 2 / sent
            exposed += times("--no-overlap", delay)
            overlapped += times("", delay)
        base, off, on = map(statistics.median, (fast, exposed, overlapped))
        print(
            f"| {name} | {base:.2f} | {off:.2f} | {on:.2f} | {1 - base / off:.0%} | {(off - on) / (off - base):.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=["exact", "hidden"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="run the schedules whose names hold this")
    args = parser.parse_args()
    exact() if args.experiment == "exact" else hidden(args.rounds, args.only)
