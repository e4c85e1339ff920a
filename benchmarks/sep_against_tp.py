"""Paddle's comparison of segment and tensor parallelism: the loss, and the costs as the sequence grows."""

import os
import statistics
from typing import Any

from works import Work, llama

from plait.layout.degrees import Layout
from plait.model.families import read_architecture
from plait.plan.memory import fullest
from plait.plan.traffic import traffic
from plait.plan.workload import Workload
from plait.train.loop import Loop

SMALL = llama(256, 4, 8, 8, 688, 1024, tied=False)
LLAMA_7B = llama(4096, 32, 32, 32, 11008, 32000, tied=False)
AXES = ("sep", "tp")


def record_bytes_sent() -> None:
    make_record = Loop._record

    def counting(loop: Loop, *args: Any) -> Any:
        mesh = loop.state.mesh
        sent = sum(group.bytes_sent for group in (mesh.tp, mesh.sep, mesh.shard, mesh.world))
        return make_record(loop, *args) | {"bytes_sent": sent}

    Loop._record = counting


def compare_losses() -> None:
    work = Work(SMALL, seq_len=128, batch=2, micro_batch=2)
    sep, tp = ([record["loss"] for record in work.train(60, f"--{axis} 2 --device cpu")] for axis in AXES)
    worst = max(abs(a - b) for a, b in zip(sep, tp, strict=True))
    print(f"60 steps: sep {sep[0]:.4f} to {sep[-1]:.4f}, tp {tp[0]:.4f} to {tp[-1]:.4f}, largest gap {worst:.1e}\n")


def measure_small() -> None:
    print("| tokens | axis | s a step | MiB sent | as counted | peak MiB |\n" + "|---" * 6 + "|")
    for seq_len in (512, 2048, 8192):
        for axis in AXES:
            records = Work(SMALL, seq_len, 1, 1).train(4, f"--{axis} 2 --device cpu", [record_bytes_sent])
            seconds = statistics.median(record["step_time"] for record in records[1:])
            sent = records[-1]["bytes_sent"] - records[-2]["bytes_sent"]
            work = Workload(read_architecture(SMALL), Layout(**{axis: 2}), seq_len, precision="fp32", device="cpu")
            sizes = (sent, sum(traffic(work, 0)), records[-1]["peak_memory"])
            print(f"| {seq_len} | {axis} 2 | {seconds:.2f} | " + " | ".join(f"{n / 2**20:.1f}" for n in sizes) + " |")


def compute_7b() -> None:
    print("\n| tokens | axis | GiB sent | peak GiB, estimated |\n" + "|---" * 4 + "|")
    for seq_len in (4096, 32768, 131072):
        for axis in AXES:
            work = Workload(read_architecture(LLAMA_7B), Layout(**{axis: 8}), seq_len)
            print(f"| {seq_len} | {axis} 8 | {sum(traffic(work, 0)) / 2**30:.1f} | {fullest(work).peak / 2**30:.1f} |")


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)  # Freed tensors leave the process, so its peak is theirs.
    compare_losses()
    measure_small()
    compute_7b()
