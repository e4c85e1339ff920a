"""What fp8 does to the loss: python benchmarks/fp8_loss.py FOLDER [FLAGS of plait train]

Trains on Python's language reference in bf16 and in fp8. Whatever FOLDER already holds is not done again.
"""

import sys
from pathlib import Path

import numpy as np
from works import train_on_real_text

from plait.monitor.metrics import read_metrics

WORK = "--model HuggingFaceTB/SmolLM2-135M --max-steps 200 --seq-len 128 --global-batch-size 2 --eval-share 0.05"


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder, figures = Path(sys.argv[1]), {}
    for precision in ("bf16", "fp8"):
        flags = f"{WORK} --save-only-model {' '.join(sys.argv[2:])} --precision {precision}"
        records = read_metrics(train_on_real_text(folder, precision, flags))
        losses = np.array([record["loss"] for record in records])
        figures[precision] = losses.mean(), losses[-len(losses) // 4 :].mean(), records[-1]["eval_loss"]
    print("| Loss | bf16 | fp8 | Gap |\n" + "|---" * 4 + "|")
    names = ("Mean of all steps", "Mean of the last quarter", "Held out, at the end")
    for name, plain, narrow in zip(names, *figures.values(), strict=True):
        print(f"| {name} | {plain:.4f} | {narrow:.4f} | {narrow / plain - 1:+.2%} |")


if __name__ == "__main__":
    main()
