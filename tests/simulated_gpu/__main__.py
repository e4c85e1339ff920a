"""python -m tests.simulated_gpu COMMAND...: run a command, and every Python that it starts, on the simulated GPU."""

import argparse
import signal
import subprocess
import sys

from tests.simulated_gpu import simulate


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulated_gpu", description=__doc__.partition(": ")[2])
    parser.add_argument("--gpus", type=int, default=1, help="how many cards the machine has (default: 1)")
    parser.add_argument("--plant", action="append", default=[], metavar="MODULE:FUNCTION", help="call in each process")
    parser.add_argument("command", nargs=argparse.PARSER)
    args = parser.parse_args()
    signal.signal(signal.SIGINT, lambda *_: None)  # The terminal sends it to the command too, which may want to save.
    try:
        with simulate(args.gpus) as gpu:
            gpu.plant(*args.plant)
            return subprocess.call(args.command)
    except AssertionError as faults:
        return str(faults)


sys.exit(main())
