"""Training states in which every element is known, and short ways to save and resume them."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file

from plait.checkpoint.format.contents import list_items
from plait.checkpoint.format.source_map import SourceMap
from plait.checkpoint.history.record import History
from plait.checkpoint.history.search import CheckpointSearch
from plait.checkpoint.loading.preview import preview_resume
from plait.checkpoint.loading.resume import open_run, restore
from plait.checkpoint.saving.save import save_checkpoint
from plait.checkpoint.trainer_state import TrainerState
from plait.config.checkpoint import SaveSettings
from plait.layout.degrees import Layout
from plait.parallel.group import Group
from plait.state.buffers import STATE_ROWS, FlatBuffers
from plait.state.owned import Owned, held
from plait.storage.opening import open_store
from tests.layout.plans import indices, make_plan

MODEL_FILES = {
    "config.json": b'{"model_type": "toy", "dtype": "float32"}',
    "tokenizer.json": b'{"words": ["a", "b"]}',
    "additional_chat_templates/tool.jinja": b"{{ tools }}",
}
ROWS = (*STATE_ROWS, "ema")


def small_plan(**degrees):
    return make_plan(Layout(**degrees), layers=2, frozen=True)


def truth(plan, step, dtype=torch.bfloat16):
    """Whole flat tensors by row and name. No two fp32 elements are equal, within a step or across steps."""
    values, count = {row: {} for row in ROWS}, step << 18
    for row in ROWS:
        for name, spec in sorted(plan.tensors.items()):
            # Counting through the bit patterns above 1.0 in odd strides fills every bit of the mantissa.
            patterns = 0x3F800000 + torch.arange(count, count + spec.numel) * 40503 % (1 << 25)
            values[row][name] = patterns.int().view(torch.float32)
            count += spec.numel
    for name in plan.frozen:
        values["master"][name] = values["master"][name].to(dtype).float()
    return values


def blank(plan, rank, dtype=torch.bfloat16, ema=False, device="cpu"):
    """A rank's owned data, full of NaN so that anything not loaded shows."""
    buffers = FlatBuffers(plan, rank, dtype, torch.device(device))
    buffers.state.fill_(torch.nan)
    buffers.parameters.fill_(torch.nan)
    owned = Owned.of(buffers)
    return replace(owned, rows={**owned.rows, "ema": buffers.master.clone()}) if ema else owned


def put(owned, values):
    for row, buffer, extent in _places(owned):
        held(buffer, extent).copy_(values[row][extent.name][indices(extent)])
    return owned


def assert_holds(owned, values):
    """The owned elements have these values, and no other element was touched."""
    filled = 0
    for row, buffer, extent in _places(owned):
        expected = values[row][extent.name][indices(extent)].to(buffer.dtype)
        assert torch.equal(held(buffer, extent).cpu(), expected), (row, extent)
        filled += extent.size
    assert sum(int((~buffer.isnan()).sum()) for buffer in (*owned.rows.values(), owned.frozen)) == filled


def _places(owned):
    yield from ((row, buffer, extent) for row, buffer in owned.rows.items() for extent in owned.extents)
    yield from (("master", owned.frozen, extent) for extent in owned.frozen_extents)


def save(location, step, plan=None, *, dtype=torch.bfloat16, ema=False, owned=None, peers=None, extras=None, **flags):
    """Save `truth(plan, step)`: all ranks' from this process, or with `peers` this rank's. Returns the messages."""
    plan, messages = plan or small_plan(), []
    if owned is None:
        values, ranks = truth(plan, step, dtype), [peers.index] if peers else range(plan.layout.world_size)
        owned = {rank: put(blank(plan, rank, dtype, ema), values) for rank in ranks}
    trainer_state, settings = TrainerState(step, {"record": {"step": step}}, extras or {}), SaveSettings(**flags)
    store = location if hasattr(location, "put") else open_store(location)
    save_checkpoint(store, settings, plan, dtype, trainer_state, MODEL_FILES, peers or Group(), owned, messages.append)
    return messages


def resume(location, plan=None, *, rank=0, dtype=torch.bfloat16, ema=False, peers=None, **flags):
    plan, messages = plan or small_plan(), []
    owned = blank(plan, peers.index if peers else rank, dtype, ema)
    return restore_into(owned, location, plan, SaveSettings(**flags), peers, messages.append), owned, messages


def restore_into(owned, run_folder, plan, settings, peers=None, notify=print):
    peers = peers or Group()
    return restore(open_run(settings, History(settings, run_folder, peers), peers, notify), plan, owned, notify)


def save_buffers(buffers, run_folder, settings, state, model_files, peers=None):
    store, owned = open_store(run_folder), {buffers.map.rank: Owned.of(buffers)}
    dtype = buffers.parameters.dtype
    save_checkpoint(store, settings, buffers.plan, dtype, state, model_files, peers or Group(), owned, print)


def preview(settings, run_folder):
    return preview_resume(CheckpointSearch(settings, History(settings, run_folder, Group()), Group()))


def items_of(plan, **flags):
    tensors = SourceMap().covering({name: spec.shape for name, spec in plan.tensors.items()})
    return list(list_items(SaveSettings(**flags), plan, "BF16", False, tensors))


def resumed_step(location, plan=None, **options):
    """The step that a resume finds, having checked that it loaded exactly that step's state."""
    plan = plan or small_plan()
    trainer_state, owned, _ = resume(location, plan, **options)
    if trainer_state is None:
        return None
    assert trainer_state.trainer == {"record": {"step": trainer_state.step}}
    assert_holds(owned, truth(plan, trainer_state.step))
    return trainer_state.step


def read_part(checkpoint, part):
    """With safetensors' own reader."""
    index = json.loads((checkpoint / f"{part}.safetensors.index.json").read_text())
    files = sorted(set(index["weight_map"].values()))
    return {key: tensor for file in files for key, tensor in load_file(checkpoint / file).items()}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def world():
    import torch.distributed as dist

    return Group(range(dist.get_world_size()), dist.get_rank())
