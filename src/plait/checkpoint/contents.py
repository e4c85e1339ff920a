"""Which tensors a checkpoint holds, in which files, and which process writes each. Every process works out the same."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from plait.checkpoint.manifest import MARK, Encoding, Part, StoredTensor
from plait.checkpoint.settings import SaveSettings
from plait.checkpoint.tensor_file import Entry, file_name, into_files, make_header
from plait.layout.shard_map import Extent
from plait.layout.shard_plan import ShardPlan

MOMENTS = ("exp_avg", "exp_avg_sq")
_ENCODINGS: dict[tuple[str | None, str], Encoding] = {
    ("int8", "exp_avg"): "sqrt8",
    ("int8", "exp_avg_sq"): "log8",
    ("int4", "exp_avg"): "sqrt4",
    ("int4", "exp_avg_sq"): "log4",
}

# For each tensor, the extents that make it up and the process that holds each.
Holdings = Mapping[str, Sequence[tuple[int, Extent]]]


class Item(NamedTuple):
    """A stored tensor, and the row of the model's tensor `name` that it is made from."""

    part: Part
    entry: Entry
    name: str
    row: str


class PlannedFile(NamedTuple):
    name: str
    part: Part
    writer: int
    header: bytes
    items: list[Item]
    tensors: dict[str, StoredTensor]


def model_dtype(settings: SaveSettings, precision: str) -> str:
    return precision if settings.save_model_weights else "F32"


def list_items(settings: SaveSettings, plan: ShardPlan, precision: str, ema: bool) -> Iterator[Item]:
    dtype = model_dtype(settings, precision)
    for name, spec in plan.tensors.items():
        yield Item("model", Entry(name, dtype, spec.shape), name, "master")
        if name in plan.frozen:
            continue
        if ema:
            yield Item("ema", Entry(name, "F32", spec.shape), name, "ema")
        if settings.save_only_model:
            continue
        if settings.save_master_weights and dtype != "F32":
            yield Item("master_weights", Entry(name, "F32", spec.shape), name, "master")
        for row in MOMENTS:
            # Norms and biases are too small to matter to the size.
            encoding = _ENCODINGS.get((settings.compress, row)) if len(spec.shape) > 1 else None
            yield Item("optimizer", Entry(f"{name}/{row}", "F32", spec.shape, encoding), name, row)


def plan_files(items: list[Item], holdings: Holdings, writers: int) -> list[PlannedFile]:
    writer_of = _balance(items, holdings, writers)
    files = []
    for part in dict.fromkeys(item.part for item in items):
        by_key = {item.entry.key: item for item in items if item.part == part}
        shares: list[list[Entry]] = [[] for _ in range(writers)]
        for item in by_key.values():
            shares[writer_of[item]].append(item.entry)
        cut = [(writer, entries) for writer, share in enumerate(shares) for entries in into_files(share)]
        for number, (writer, entries) in enumerate(cut, start=1):
            name = file_name(part, number, len(cut))
            header, tensors = make_header(name, entries, MARK)
            files.append(PlannedFile(name, part, writer, header, [by_key[entry.key] for entry in entries], tensors))
    return files


def _balance(items: list[Item], holdings: Holdings, writers: int) -> dict[Item, int]:
    """Largest first, each to the process that holds most of it while that one has room, or else to the least loaded."""
    fair, loads, writer_of = sum(item.entry.nbytes for item in items) / writers, [0] * writers, {}
    for item in sorted(items, key=lambda item: -item.entry.nbytes):
        held: Counter[int] = Counter()
        for process, extent in holdings.get(item.name, ()):
            held[process] += extent.size
        with_room = (process for process, _ in held.most_common() if loads[process] + item.entry.nbytes <= fair)
        writer = next(with_room, loads.index(min(loads)))
        writer_of[item] = writer
        loads[writer] += item.entry.nbytes
    return writer_of
