"""Read a running job's weights from another process, between two of its updates.

plait train --model MODEL --data DATA --output-dir runs/a &
python examples/read_live_weights.py runs/a
"""

import sys

import plait


def main(run_folder: str) -> None:
    with plait.LiveBuffers(run_folder) as live:
        # The job holds back its next update inside this block, so copy now and compute later.
        with live.paused() as step:
            weights = live.weights()
        print(f"step {step}")
        for name, weight in weights.items():
            print(f"{name} {list(weight.shape)}: norm {weight.norm():.6f}")
        for rank in live.ranks:
            views = live.views(rank)  # The job's own memory: its shares of the weights, masters and moments.
            print(f"rank {rank}: {len(views)} views of {sum(view.nbytes for view in views.values()):,} bytes")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
