"""What a lossy checkpoint does to the loss: python benchmarks/compression.py FOLDER [--draw docs/compression.svg]

Trains a model in bf16 on Python's language reference, stores that one state in each way, and resumes from each.
Whatever FOLDER already holds is not done again.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from works import train_on_real_text

from plait.checkpoint.format.description import read_description
from plait.checkpoint.history.record import History
from plait.checkpoint.loading.resume import open_run, restore
from plait.checkpoint.saving.save import save_checkpoint
from plait.checkpoint.tools import find_checkpoints
from plait.config.checkpoint import SaveSettings
from plait.hub.download import description_files
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import ParameterSpec, TensorSpec
from plait.monitor.metrics import read_metrics
from plait.parallel.group import Group
from plait.state.buffers import FlatBuffers
from plait.state.owned import Owned
from plait.storage.store import LocalStore

LOSSY = {
    "int4, no masters": {"compress": "int4", "save_master_weights": False},
    "int8": {"compress": "int8"},
}
# An exact resume that sums its gradients in another order shows how much of a gap is mere rounding.
CONTROL = "exact, other micro-batches"
COLOURS = {"exact": "#222222", "int4, no masters": "#c2620f", "int8": "#2f6fc0", CONTROL: "#9a9a9a"}


def train(args: argparse.Namespace, name: str, flags: str) -> Path:
    work = (
        f"--model {args.model} --precision bf16 --max-steps {args.before + args.after} --seq-len {args.seq_len} "
        f"--global-batch-size {args.batch} --lr-scheduler-type constant --deterministic"
    )
    return train_on_real_text(args.folder, name, f"{work} {flags}")


def store_again(checkpoint: Path, folder: Path, flags: dict) -> Path:
    if not (folder / checkpoint.name).exists():
        stored = find_checkpoints(str(checkpoint))[0].manifest.parameters
        specs = tuple(ParameterSpec(name, (TensorSpec(name, it.shape),)) for name, it in stored.items())
        plan, settings, alone = ShardPlan(specs, Layout()), SaveSettings(resume_from=str(checkpoint), **flags), Group()
        owned = Owned.of(FlatBuffers(plan, 0, torch.bfloat16, torch.device("cpu")))
        state = restore(open_run(settings, History(settings, folder, alone), alone, print), plan, owned, print)
        files = read_description(description_files(checkpoint))
        save_checkpoint(LocalStore(folder), settings, plan, owned.dtype, state, files, alone, {0: owned}, print)
    return folder / checkpoint.name


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def panel(top: int, title: str, steps: range, curves: dict[str, np.ndarray]) -> list[str]:
    low, high = min(map(np.min, curves.values())), max(map(np.max, curves.values()))

    def place(step: float, value: float) -> tuple[float, float]:
        return 60 + 680 * (step - steps[0]) / (len(steps) - 1), top + 170 - 150 * (value - low) / (high - low)

    parts = [f'<text x="60" y="{top + 8}" font-weight="bold">{title}</text>']
    for value in np.linspace(low, high, 5):
        y = place(steps[0], value)[1]
        parts += [f'<path d="M60 {y:.1f}H740" stroke="#e4e4e4"/><text x="14" y="{y + 4:.1f}">{value:.2f}</text>']
    parts += [f'<text x="{place(step, low)[0] - 8:.1f}" y="{top + 188}">{step}</text>' for step in steps[9::10]]
    for name, values in curves.items():
        points = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in zip(steps, values, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{COLOURS[name]}" stroke-width="1.4"/>')
    return parts


def draw(path: Path, steps: range, losses: dict[str, np.ndarray], gaps: dict[str, np.ndarray]) -> None:
    parts = [f'<text x="{60 + 150 * n}" y="20" fill="{COLOURS[name]}">{name}</text>' for n, name in enumerate(losses)]
    parts += panel(40, "Loss at each step after the resume", steps, losses)
    parts += panel(250, "Gap to the exact resume, in percent", steps, gaps)
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 450" font-family="sans-serif" font-size="12">'
    path.write_text("\n".join([head, '<rect width="760" height="450" fill="#fff"/>', *parts, "</svg>\n"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--before", type=int, default=50, help="steps before the checkpoint")
    parser.add_argument("--after", type=int, default=50, help="steps after the resume")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--draw", type=Path, help="write the curves to this SVG file")
    args = parser.parse_args()
    exact = train(args, "start", f"--stop-at-step {args.before}") / f"checkpoint-{args.before}"
    starts = {"exact": exact}
    starts |= {name: store_again(exact, args.folder / f"start-{f['compress']}", f) for name, f in LOSSY.items()}
    starts[CONTROL], losses = exact, {}
    for name, start in starts.items():
        other_order = "--micro-batch-size 1" if name == CONTROL else ""
        records = read_metrics(train(args, name, f"--resume-from {start} --save-only-model {other_order}"))
        losses[name] = np.array([record["loss"] for record in records if record["step"] > args.before])
    gaps = {name: 100 * (values / losses["exact"] - 1) for name, values in losses.items()}
    print("| Resume | MB | Smaller | Mean loss | Gap of the mean | Mean gap | Largest gap |\n" + "|---" * 7 + "|")
    for name, values in losses.items():
        print(
            f"| {name} | {size(starts[name]) / 1e6:.1f} | {1 - size(starts[name]) / size(exact):.1%} "
            f"| {values.mean():.4f} | {values.mean() / losses['exact'].mean() - 1:+.3%} "
            f"| {np.abs(gaps[name]).mean():.3f}% | {np.abs(gaps[name]).max():.3f}% |"
        )
    if args.draw:
        draw(args.draw, range(args.before + 1, args.before + args.after + 1), losses, gaps)


if __name__ == "__main__":
    main()
