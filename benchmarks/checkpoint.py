"""What checkpoints cost: python benchmarks/checkpoint.py COMMAND --help"""

import argparse
import os
import re
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import checkpoint_stall
import torch
import torch.distributed as dist
from torch import Tensor
from works import llama

from plait.checkpoint.history.record import History
from plait.checkpoint.loading.resume import open_run, restore
from plait.checkpoint.saving.save import save_checkpoint
from plait.checkpoint.trainer_state import TrainerState
from plait.config.checkpoint import SaveSettings
from plait.launch.launcher import run_ranks
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.model.families import read_architecture
from plait.model.stages import assign_layers
from plait.parallel.group import Group
from plait.state.buffers import STATE_ROWS
from plait.state.owned import Owned
from plait.storage.opening import open_store

SMOLLM2 = llama(576, 30, 9, 3, 1536, 49152, tied=True)
SAVED_ON, LOADED_ON = Layout(sharding=2), Layout(tp=2)


def plan_for(layout: Layout, copies: int) -> ShardPlan:
    model = read_architecture(SMOLLM2)
    specs = model.parameter_specs(layout.tp, assign_layers(model, layout, 2048))
    copied = (
        replace(spec, name=f"{n}.{spec.name}", tensors=tuple(replace(t, name=f"{n}.{t.name}") for t in spec.tensors))
        for n in range(copies)
        for spec in specs
    )
    return ShardPlan(tuple(copied), layout)


def packed(sizes: Sequence[int]) -> Iterator[int]:
    """Offsets for pieces that lie back to back."""
    return accumulate(sizes[:-1], initial=0)


class Rank:
    """The same fp32 masters and moments for every contender."""

    def __init__(self, folder: Path, copies: int) -> None:
        self.folder, self.peers = folder, Group(range(2), dist.get_rank())
        self.saved, self.loaded = plan_for(SAVED_ON, copies), plan_for(LOADED_ON, copies)
        self.numel = sum(tensor.numel for tensor in self.saved.tensors.values())
        self.rows = {row: torch.rand(int(0.52 * self.numel)) for row in STATE_ROWS}
        self.results: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def measure(self, name: str, act: Callable[[], object]) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        dist.barrier()
        before, began = resident("VmRSS"), time.perf_counter()
        act()
        dist.barrier()
        self.results[name].append((time.perf_counter() - began, resident("VmHWM") - before))
        if self.peers.index == 0:
            print(f"{name}: {self.results[name][-1][0]:.2f} s", flush=True)

    def owned(self, plan: ShardPlan) -> Owned:
        extents = plan.map(self.peers.index).owned
        offsets = packed([extent.size for extent in extents])
        return Owned([it._replace(offset=at) for it, at in zip(extents, offsets, strict=True)], self.rows)

    def distributed_tensors(self, plan: ShardPlan) -> dict[str, dict[str, Tensor]]:
        """Cut by rows to save, as FSDP has them, and as tensor parallelism has them to load.

        Each copy of the model is a checkpoint of its own, because `dcp.save` holds a clone of all that it writes.
        """
        from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

        mesh, specs, state = DeviceMesh("cpu", [0, 1]), list(plan.tensors.values()), defaultdict(dict)
        cuts = [Shard(spec.dim) if spec.windows or plan.layout.tp == 1 else Replicate() for spec in specs]
        wholes = [torch.empty(spec.shape, device="meta") for spec in specs]
        parts = [it.chunk(2, cut.dim)[0] if cut.is_shard() else it for it, cut in zip(wholes, cuts, strict=True)]
        offsets = packed([part.numel() for part in parts])
        for spec, cut, part, at in zip(specs, cuts, parts, offsets, strict=True):
            for row, buffer in self.rows.items():
                local = buffer[at : at + part.numel()].view(part.shape)
                state[spec.name.partition(".")[0]][f"{spec.name}/{row}"] = DTensor.from_local(local, mesh, [cut])
        return state

    def write_plainly(self) -> None:
        data, left = self.rows["master"].numpy().data.cast("B"), 14 * self.numel // 2
        with open(self.folder / f"plain/{self.peers.index}", "wb", buffering=0) as file:
            while left:
                left -= file.write(data[:left])
            os.fsync(file.fileno())

    def renew(self, name: str) -> None:
        """Empty a folder, and let the disk finish with its old files."""
        if self.peers.index == 0:
            shutil.rmtree(self.folder / name, ignore_errors=True)
            (self.folder / name).mkdir()
            os.sync()
        dist.barrier()

    def uncache(self, name: str) -> None:
        for path in filter(Path.is_file, (self.folder / name).rglob("*")):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measure_storage(options: dict[str, Any]) -> dict[str, list[tuple[float, int]]]:
    import torch.distributed.checkpoint as dcp

    warnings.simplefilter("ignore")
    rank, settings = Rank(Path(options["folder"]), options["copies"]), SaveSettings()
    ours, theirs, peers = rank.folder / "plait", rank.folder / "dcp", rank.peers
    source, target = {peers.index: rank.owned(rank.saved)}, rank.owned(rank.loaded)
    saving = (open_store(ours), settings, rank.saved, torch.bfloat16, TrainerState(1, {}), {}, peers, source, len)
    for _ in range(options["saves"] or options["repeats"]):
        rank.renew("plait")
        rank.renew("plain")
        rank.measure("plain write and sync", rank.write_plainly)
        rank.renew("plain")
        rank.measure("Plait save", lambda: save_checkpoint(*saving))
    for copy, state in rank.distributed_tensors(rank.saved).items():
        dcp.save(state, checkpoint_id=theirs / copy)
    states = rank.distributed_tensors(rank.loaded)

    def load() -> None:
        restore(open_run(settings, History(settings, ours, peers), peers, print), rank.loaded, target, print)

    loads = {
        "Plait load": ("plait", load),
        "dcp.load": ("dcp", lambda: [dcp.load(state, checkpoint_id=theirs / copy) for copy, state in states.items()]),
    }
    for _ in range(options["repeats"]):
        for name, (folder, load) in loads.items():
            rank.uncache(folder)
            rank.measure(f"{name}, from disk", load)
            if options["cached"]:
                rank.measure(f"{name}, from the page cache", load)
    return rank.results


def storage(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        options = {"folder": folder} | {name: getattr(args, name) for name in ("copies", "repeats", "saves", "cached")}
        ranks = run_ranks(measure_storage, 2, options)
    numel = sum(tensor.numel for tensor in plan_for(SAVED_ON, args.copies).tensors.values())
    print(f"\n{14 * numel / 1e9:.2f} GB written, {12 * numel / 1e9:.2f} GB loaded\n")
    print("| | Median s | Range s | Extra MiB per rank |\n|---|---|---|---|")
    for name in sorted(ranks[0], key=lambda name: name.partition(",")[2]):
        seconds = [elapsed for elapsed, _ in ranks[0][name]]
        extra = max(grown for rank in ranks for _, grown in rank[name]) >> 20
        print(f"| {name} | {statistics.median(seconds):.2f} | {min(seconds):.2f}-{max(seconds):.2f} | {extra} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser(
        "storage", help="save on --sharding 2 and load on --tp 2, against a plain write and DCP"
    )
    command.add_argument("--copies", type=int, default=1, help="of SmolLM2-135M's state, 1.9 GB each")
    command.add_argument("--repeats", type=int, default=5)
    command.add_argument("--saves", type=int, help="repeat the writes only this often")
    command.add_argument("--cached", action=argparse.BooleanOptionalAction, default=True, help="also load when cached")
    command.add_argument("--folder", type=Path, help="on the disk to measure (default: the temporary folder)")
    command.set_defaults(run=storage)
    checkpoint_stall.add_commands(commands)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
