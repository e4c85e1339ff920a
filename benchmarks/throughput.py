"""Plait and its peers on the same work, taking turns.

python benchmarks/throughput.py cpu-25m    # two CPU ranks
python benchmarks/throughput.py 1b         # one GPU; also 8b-layers and smollm2
"""

import argparse
import dataclasses
import statistics
from collections import defaultdict

import peers
from works import Work, llama

from plait.train.launch import PRELOADED, run_ranks

WORKS = {
    "cpu-25m": Work(llama(512, 8, 8, 4, 1408, 4096, tied=False), seq_len=256, batch=8, micro_batch=2),
    "1b": Work(llama(2048, 16, 32, 8, 8192, 128256, tied=True), seq_len=4096, batch=16, micro_batch=2),
    "8b-layers": Work(llama(4096, 8, 32, 8, 14336, 128256, tied=False), seq_len=8192, batch=8, micro_batch=1),
    "smollm2": Work(llama(576, 30, 9, 3, 1536, 49152, tied=True), seq_len=2048, batch=32, micro_batch=4),
}
# Plait's flags, and the peers that those face.
CPU_CONTESTS = {
    "--sharding 2": ["DDP + ZeroRedundancyOptimizer"],
    "--pp 2": ["torch pipelining, 1F1B"],
    "--pp 2 --vpp 2": ["torch pipelining, interleaved"],
    "--tp 2": ["DTensor"],
}
GPU_CONTESTS = {"--sharding 1": ["transformers, compiled"]}
WARM_UP_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=WORKS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="timed steps in each round")
    parser.add_argument("--only", default="", help="run the contests whose flags hold this, such as sharding")
    args = parser.parse_args()
    PRELOADED.append("transformers.models.llama.modeling_llama")  # Once, and not in every rank of every round.
    work, steps, on_cpu = WORKS[args.work], WARM_UP_STEPS + args.steps, args.work.startswith("cpu")
    device, ranks, contests = ("cpu", 2, CPU_CONTESTS) if on_cpu else ("cuda", 1, GPU_CONTESTS)
    print("| | s a step, median | least to most | tokens/s | peak GiB | Plait's speed over it |\n" + "|---" * 6 + "|")
    for flags, rivals in contests.items():
        if args.only not in flags:
            continue
        records = defaultdict(list)
        for _ in range(args.rounds):
            records[f"Plait `{flags}`"] += work.train(steps, f"{flags} --device {device}")[WARM_UP_STEPS:]
            if not on_cpu:
                packed = dataclasses.replace(work, mixed_lengths=True).train(steps, flags)
                records["Plait, packed documents"] += packed[WARM_UP_STEPS:]
            for peer in rivals:
                request = {"peer": peer, "work": dataclasses.asdict(work), "steps": steps, "device": device}
                records[peer] += run_ranks(peers.measure, ranks, request, deadline=1800)[0][WARM_UP_STEPS:]
        ours = None
        for name, found in records.items():
            times, memory = [record["step_time"] for record in found], max(r["peak_memory"] for r in found) / 2**30
            median = statistics.median(times)
            ours = ours or median
            print(
                f"| {name} | {median:.3f} | {min(times):.3f} to {max(times):.3f} "
                f"| {work.batch * work.seq_len / median:,.0f} | {memory:.2f} | {median / ours:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
