"""`plait checkpoint`: inspect, verify, export and compare stored checkpoints."""

import argparse
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from plait.cli import snapshots
from plait.errors import PlaitError
from plait.host.waiting import to_stderr

_WHERE = "a checkpoint's folder or URL, or a run's for its newest"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    inspect = commands.add_parser("inspect", help="show a checkpoint's step, sizes and tensors")
    inspect.add_argument("folder", metavar="DIR", help=_WHERE)
    inspect.add_argument("--json", action="store_true", help="print everything as one JSON object")
    inspect.set_defaults(tool=_inspect)
    verify = commands.add_parser("verify", help="check every byte; exit 1 on any damage")
    verify.add_argument("folder", metavar="DIR", help="a checkpoint's folder or URL, or a run's for all of them")
    verify.set_defaults(tool=_verify)
    export = commands.add_parser("export", help="write the weights as a plain Hugging Face model")
    export.add_argument("folder", metavar="DIR", help=_WHERE)
    export.add_argument("out", metavar="OUT", nargs="?", type=Path, help="a new folder (default: ./model-STEP)")
    export.add_argument(
        "--dtype", choices=("bf16", "fp16", "fp32", "source"), help="of the weights (default: the run's)"
    )
    export.add_argument("--ema", action="store_true", help="export the moving average of the weights")
    export.set_defaults(tool=_export)
    diff = commands.add_parser("diff", help="compare two checkpoints tensor by tensor; exit 1 if they differ")
    diff.add_argument("folder", metavar="DIR", help=_WHERE)
    diff.add_argument("other", metavar="OTHER", help="likewise")
    diff.set_defaults(tool=_diff)
    snapshots.add_commands(commands)


def run(args: argparse.Namespace) -> int:
    try:
        return int(args.tool(args))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise PlaitError(f"{error}; check the paths given, their permissions and the free space") from None


def _inspect(args: argparse.Namespace) -> int:
    from plait.checkpoint import tools

    facts = tools.inspect(tools.find_checkpoints(args.folder)[-1])
    print(json.dumps(facts, indent=1) if args.json else "\n".join(_summary(facts)))
    return 0


def _summary(facts: dict[str, Any]) -> list[str]:
    from rich.filesize import decimal

    layout = " ".join(f"--{axis} {degree}" for axis, degree in facts["layout"].items() if degree > 1)
    rows = {
        "checkpoint": facts["path"],
        "step": facts["step"],
        "saved": f"{datetime.fromtimestamp(facts['saved_at'], UTC):%Y-%m-%d %H:%M:%S} UTC by {layout or 'one rank'}",
        "parameters": f"{facts['parameters']:,}, trained in {facts['precision']}",
        "resume": "lossy: " + "; ".join(facts["losses"]) if facts["lossy"] else "exact",
        "size": f"{decimal(facts['bytes'])} in {len(facts['files'])} files",
    }
    for part, tensors in facts["tensors"].items():
        kinds = ", ".join(sorted({tensor["encoding"] or tensor["dtype"] for tensor in tensors.values()}))
        rows[part] = f"{decimal(sum(it['bytes'] for it in tensors.values()))} in {len(tensors)} tensors ({kinds})"
    if facts["missing"]:
        rows["not here"] = ", ".join(facts["missing"])
    return [f"{label:<16}{value}" for label, value in rows.items()]


def _verify(args: argparse.Namespace) -> int:
    from plait.checkpoint import tools

    damaged = False
    for folder in tools.find_checkpoints(args.folder):
        problems = tools.verify(folder)
        print("\n".join([f"{folder} is {'DAMAGED' if problems else 'whole'}", *problems]), flush=True)
        damaged |= bool(problems)
    return int(damaged)


def _export(args: argparse.Namespace) -> int:
    from plait.checkpoint.hf.export import export
    from plait.checkpoint.history.health import Health
    from plait.checkpoint.tools import find_checkpoints
    from plait.state.buffers import DTYPES

    folder = find_checkpoints(args.folder)[-1]
    health = Health.of(folder.manifest.trainer, folder.manifest.step)
    if health.sound_step < health.step:
        symptom = "or gradient was not finite" if health.is_failing else "was far above the usual"
        to_stderr(f"warning: {folder} may have diverged, since its loss {symptom}; name an earlier checkpoint if so")
    out = args.out or Path(f"model-{folder.manifest.step}")
    export(folder, out, DTYPES.get(args.dtype, args.dtype), args.ema)
    print(f"exported {folder} to {out}")
    return 0


def _diff(args: argparse.Namespace) -> int:
    from plait.checkpoint import tools

    count = 0
    for line in tools.diff(tools.find_checkpoints(args.folder)[-1], tools.find_checkpoints(args.other)[-1]):
        print(line, flush=True)
        count += 1
    print(f"{count} differences" if count else "identical")
    return int(count > 0)
