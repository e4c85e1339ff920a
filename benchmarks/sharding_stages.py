"""A rank's peak bytes for each parameter at sharding 4 in bf16, from loading the model to the end of the last save.

    python benchmarks/sharding_stages.py [--device cuda] [--family starcoder2] [STAGE ...]

It measures as memory.py does. The status is 1 if a stage is above its limit.
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import memory

from plait.launch.launcher import run_ranks

LAYERS = 32
# At stage 3 the two gathered layers come on top, with their weights in bf16 and their gradients in fp32.
LIMITS = {1: float("inf"), 2: 7.0, 3: 4.5 + 2 * (2 + 4) / LAYERS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", type=int, default=list(LIMITS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--family", default="llama")
    args, above = parser.parse_args(), False
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(64 << 10)
    with tempfile.TemporaryDirectory() as name:
        scratch, os.environ["PLAIT_CACHE"] = Path(name), name
        parameters = memory.write_model(scratch / "model", args.family, 768, LAYERS, 4096)
        memory.write_model(scratch / "tiny", args.family, 32, 2, 64)
        print(f"{args.family}, {parameters / 1e6:.0f}M parameters\n| Stage | MiB | Bytes a parameter | Limit |")
        for stage in args.stages:
            flags = f"--device {args.device} --precision bf16 --seq-len 8 --global-batch-size 4 --sharding 4"
            runs = Path(tempfile.mkdtemp(dir=scratch))
            jobs = [
                memory.prepare(f"{flags} --sharding-stage {stage}", scratch / it, runs / it) for it in ("tiny", "model")
            ]
            peak = max(run_ranks(memory.peak_of_rank, 4, [job.model_dump(mode="json") for job in jobs]))
            shutil.rmtree(runs)
            print(f"| {stage} | {peak / memory.MIB:.0f} | {peak / parameters:.2f} | {LIMITS[stage]:.2f} |", flush=True)
            above |= peak / parameters > LIMITS[stage]
    return int(above)


if __name__ == "__main__":
    sys.exit(main())
