"""Finding the newest step that is whole in RAM on every rank, and putting it on disk."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from plait.checkpoint.flash.area import Area, Origin
from plait.checkpoint.flash.slots import Label, Slots
from plait.checkpoint.save import save_checkpoint
from plait.checkpoint.settings import SaveSettings
from plait.checkpoint.store import open_store
from plait.checkpoint.tensor_file import torch_name
from plait.errors import Notify
from plait.optim.buffers import FlatBuffers
from plait.parallel.group import Group

# A rescued step is there to be resumed, so it keeps every bit, whatever the run's own checkpoints leave out.
_LOSSLESS = {"compress": None, "save_master_weights": True, "save_only_model": False}


@dataclass(frozen=True)
class Snapshot:
    origin: Origin
    label: Label
    holders: list[list[int]]  # For each rank that took it, the peers that see its slot.
    seen: dict[int, tuple[Slots, int]]  # What this peer sees, by rank.

    def fits(self, buffers: FlatBuffers) -> bool:
        """Whether each rank can take its own slot back as it is."""
        alike = self.origin.plan == buffers.plan and self.origin.dtype == torch_name(buffers.parameters.dtype)
        return alike and all(rank in holders for rank, holders in enumerate(self.holders))

    def load(self, buffers: FlatBuffers) -> int:
        """Fill the extents that this rank owns, and return the slot that they came from."""
        slots, slot = self.seen[buffers.map.rank]
        for row, packed in zip(buffers.state, slots.rows(slot, has_ema=False), strict=True):
            for target, source in slots.trained.pairs(row, packed):
                target.copy_(source)
        for target, source in slots.frozen.pairs(buffers.parameters.detach(), slots.frozen_weights()):
            target.copy_(source)
        return slot

    def persist(
        self,
        settings: SaveSettings,
        run_folder: Path,
        peers: Group,
        notify: Notify,
        model_files: Mapping[str, bytes] | None = None,
    ) -> None:
        """A collective. Without `model_files`, the first peer must see rank 0's slot, beside which they lie."""
        owned = {
            rank: slots.owned(slots.rows(slot, self.label.has_ema))
            for rank, (slots, slot) in self.seen.items()
            if self.holders[rank][rank % len(self.holders[rank])] == peers.index
        }
        if model_files is None:
            model_files = self.seen[0][0].model_files() if peers.index == 0 else {}
        store = open_store(settings.location(run_folder), settings.save_timeout)
        exact = settings.model_copy(update=_LOSSLESS)
        plan, dtype = self.origin.plan, getattr(torch, self.origin.dtype)
        save_checkpoint(store, exact, plan, dtype, self.label.progress(), model_files, peers, owned, notify)


def newest_snapshot(area: Area, peers: Group) -> Snapshot | None:
    """A collective, which pools what the peers see on their machines. All get the same step."""
    local = _whole_slots(area)
    holders: dict[tuple[int, str, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for peer, keys in enumerate(peers.gather_json(list(local))):
        for step, job, world_size, rank in keys:
            holders[step, job, world_size][rank].append(peer)
    newest = max((key for key, ranks in holders.items() if len(ranks) == key[2]), default=None)
    if newest is None:
        return None
    described = None
    if peers.index == holders[newest][0][0]:
        origin, label, _, _ = local[(*newest, 0)]
        described = origin.model_dump(mode="json"), label.model_dump(mode="json")
    stored_origin, stored_label = next(filter(None, peers.gather_json(described)))
    return Snapshot(
        Origin.model_validate(stored_origin),
        Label.model_validate(stored_label),
        [holders[newest][rank] for rank in range(newest[2])],
        {key[3]: (slots, slot) for key, (_, _, slots, slot) in local.items() if key[:3] == newest},
    )


def newest_fragment(area: Area, peers: Group) -> tuple[int, list[int]]:
    """The newest step that any rank holds, or 0, and the ranks of its job that left nothing on these machines."""
    mine = max(((step, world_size) for step, _, world_size, _ in _whole_slots(area)), default=(0, 0))
    newest, ranks = zip(*peers.gather_json([mine, area.ranks()]), strict=True)
    step, world_size = max(newest)
    return step, sorted(set(range(world_size)).difference(*ranks))


def _whole_slots(area: Area) -> dict[tuple[int, str, int, int], tuple[Origin, Label, Slots, int]]:
    """By step, job, world size and rank."""
    found = {}
    for rank in area.ranks() if area.exists() else ():
        if (origin := area.origin(rank)) and origin.is_current():
            slots = Slots(area.rank_folder(rank), origin.plan.map(rank), getattr(torch, origin.dtype))
            for slot, label in slots.labels().items():
                found[label.step, label.job, origin.plan.layout.world_size, rank] = origin, label, slots, slot
    return found
