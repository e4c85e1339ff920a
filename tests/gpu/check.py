"""All that only a real card can show, most important first. It goes on past a failure, and leaves one report."""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.works import llama
from plait.host.limits import usable_cores

ROOT = Path(__file__).parents[2]
SMOLLM2 = llama(576, 30, 9, 3, 1536, 49152, tied=True)
LONGEST_SHARE = 0.45  # Of the time, for one check. One that hangs leaves the rest to the others.
SPEED_SHARE = 0.2  # Kept for the last check, which needs the card to itself.
CORES_FOR_A_CHECK = 4  # Most of a check's time goes to compiling, on the host.
LINES_KEPT = 80
# Each takes the `gpu` tests under its paths that no earlier one has taken.
TESTS = {
    "bf16 and fp16, with graphs": ["tests/train/test_gpu.py::test_the_tuned_path_tracks_fp32"],
    "snapshots by CUDA IPC": ["tests/snapshot", "tests/train/test_gpu_faults.py"],
    "NCCL ranks on each axis": ["tests/train/test_gpu.py"],
    "kernels and attention": ["tests/ops", "tests/model"],
    "one host wait a step": ["tests/train/test_gpu_waits.py"],
    "fp8": ["tests/train/test_fp8.py"],
    "the other gpu tests": ["tests"],
}


class Check(NamedTuple):
    name: str
    arguments: list[str]  # Of Python.
    bad_news: str | None = None  # Output that fails the check, whatever its exit status.


class Result(NamedTuple):
    check: Check
    verdict: str
    seconds: float = 0
    output: str = ""


def checks(scratch, is_rehearsal):
    (scratch / "config.json").write_text(json.dumps(SMOLLM2))
    verify = ["-m", "plait", "verify", "--device", "cuda", "--model", str(scratch)]
    if is_rehearsal:  # A CPU would take hours over the default micro-batch.
        verify += ["--seq-len", "64", "--micro-batch-size", "1"]
    yield Check("self-checks and parity", verify, bad_news="FAILED")  # Training is right without a failed path.
    taken = []
    for number, (name, paths) in enumerate(TESTS.items()):
        options = ["-m", "gpu and not sweep", "-q", "--tb=short", f"--basetemp={scratch / str(number)}"]
        yield Check(name, ["-m", "pytest", *paths, *options, *(f"--deselect={path}" for path in taken)])
        taken += paths


SPEED = Check("speed and memory at 1B", ["benchmarks/throughput.py", "1b", "--steps=4", "--rounds=1", "--against"])
MACHINE = Check("the machine", ["-m", "torch.utils.collect_env"])


def run(check, longest, deadline):
    began = time.monotonic()
    if began >= deadline:
        return Result(check, "NOT RUN")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen([sys.executable, "-u", *check.arguments], cwd=ROOT, process_group=0, **streams)
        try:
            verdict = "FAILED" if process.wait(min(longest, deadline - began)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
    if check.bad_news and check.bad_news in output:
        verdict = "FAILED"
    result = Result(check, verdict, time.monotonic() - began, output)
    print(f"{check.name}: {verdict} ({result.seconds:.0f} s)", flush=True)
    return result


def report(results):
    lines = ["# Plait on a GPU", "", "| Check | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {result.check.name} | {result.verdict} | {result.seconds:.0f} |" for result in results]
    for check, verdict, _, output in results:
        kept = output.splitlines()[-LINES_KEPT if verdict == "passed" else 0 :]
        lines += [
            "",
            f"## {check.name}: {verdict}",
            "",
            "````",
            f"$ python {shlex.join(check.arguments)}",
            *kept,
            "````",
        ]
    return "\n".join(lines) + "\n"


def run_all(shared, alone, seconds, at_once, path):
    """Whether all passed. The report is written after each check, so that it survives an interruption."""
    end, longest, results = time.monotonic() + seconds, LONGEST_SHARE * seconds, []

    def add(result):
        results.append(result)
        path.write_text(report(results))

    with ThreadPoolExecutor(at_once) as pool:
        for result in pool.map(lambda check: run(check, longest, end - SPEED_SHARE * seconds * bool(alone)), shared):
            add(result)
    for check in alone:
        add(run(check, longest, end))
    return all(result.verdict == "passed" for result in results)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.check", description=__doc__)
    parser.add_argument("--minutes", type=float, default=8.5, help="when to stop at the latest (default: 8.5)")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"), help="default: gpu-check.md")
    args = parser.parse_args()
    import torch

    if not torch.cuda.is_available():
        return "torch sees no GPU; to rehearse, run `python -m tests.simulated_gpu python -m tests.gpu.check`"
    is_rehearsal = "SIMULATED_GPU" in os.environ
    at_once = max(1, min(4, usable_cores() // CORES_FOR_A_CHECK))
    with tempfile.TemporaryDirectory() as scratch:
        shared, alone = [MACHINE, *checks(Path(scratch), is_rehearsal)], [] if is_rehearsal else [SPEED]
        passed = run_all(shared, alone, 60 * args.minutes, at_once, args.report)
    print(f"{'All passed' if passed else 'Not all passed'}; see {args.report}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
