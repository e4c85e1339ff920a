"""Finding the newest step that is whole in RAM on every rank, and putting it on disk."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from plait.checkpoint.commit import replacing_lossy
from plait.checkpoint.format.tensor_file import torch_name
from plait.checkpoint.history.destination import Destination
from plait.checkpoint.history.health import measured
from plait.checkpoint.history.record import History
from plait.checkpoint.saving.save import save_checkpoint
from plait.config.checkpoint import SaveSettings
from plait.errors import Notify
from plait.parallel.group import Group
from plait.snapshot.shm_directory import ShmDirectory, SnapshotMetadata
from plait.snapshot.slots import SlotMetadata, Slots
from plait.state.buffers import FlatBuffers
from plait.storage.store import Store

# A rescued step is there to be resumed, so it keeps every bit, whatever the run's own checkpoints leave out.
_LOSSLESS = {"compress": None, "save_master_weights": True, "save_only_model": False}

Accepts = Callable[[SnapshotMetadata, SlotMetadata], bool]  # Which slots count.


@dataclass(frozen=True)
class Snapshot:
    metadata: SnapshotMetadata
    slot_metadata: SlotMetadata
    holders: list[list[int]]  # For each rank that took it, the peers that see its slot.
    seen: dict[int, tuple[Slots, int]]  # What this peer sees, by rank.

    @property
    def step(self) -> int:
        return self.slot_metadata.step

    def fits(self, buffers: FlatBuffers) -> bool:
        """Whether each rank can take its own slot back as it is."""
        alike = self.metadata.plan == buffers.plan and self.metadata.dtype == torch_name(buffers.parameters.dtype)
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
        destination: Destination,
        peers: Group,
        notify: Notify,
        model_files: Mapping[str, bytes] | None = None,
        history: History | None = None,
        *,
        rotate: bool = True,
    ) -> None:
        """A collective. Without `model_files`, the first peer must see rank 0's slot, beside which they lie.

        With a `history`, the checkpoint is that folder's, which may be a copy of the one that took the snapshot.
        """
        owned = {
            rank: slots.owned(slots.rows(slot, self.slot_metadata.has_ema))
            for rank, (slots, slot) in self.seen.items()
            if self.holders[rank][rank % len(self.holders[rank])] == peers.index
        }
        if model_files is None:
            model_files = self.seen[0][0].model_files() if peers.index == 0 else {}
        plan, dtype = self.metadata.plan, getattr(torch, self.metadata.dtype)
        progress = measured(self.slot_metadata.progress(), owned.values(), peers)
        progress = history.take_over(progress) if history else progress

        def write(store: Store, settings: SaveSettings) -> None:
            exact = settings.model_copy(update=_LOSSLESS)
            exact = exact if rotate else exact.model_copy(update={"save_total_limit": None})
            with replacing_lossy(store, progress, peers):
                save_checkpoint(store, exact, plan, dtype, progress, model_files, peers, owned, notify)

        destination.save(write, peers, notify)


def newest_snapshot(shm: ShmDirectory, peers: Group, accepts: Accepts | None = None) -> Snapshot | None:
    """A collective, which pools what the peers see on their machines. All get the same step."""
    local = whole_slots(shm, accepts)
    holders: dict[tuple[int, str, int], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for peer, keys in enumerate(peers.gather_json(list(local))):
        for step, job, world_size, rank in keys:
            holders[step, job, world_size][rank].append(peer)
    newest = max((key for key, ranks in holders.items() if len(ranks) == key[2]), default=None)
    if newest is None:
        return None
    described = None
    if peers.index == holders[newest][0][0]:
        metadata, slot_metadata, _, _ = local[(*newest, 0)]
        described = metadata.model_dump(mode="json"), slot_metadata.model_dump(mode="json")
    stored_metadata, stored_slot_metadata = next(filter(None, peers.gather_json(described)))
    return Snapshot(
        SnapshotMetadata.model_validate(stored_metadata),
        SlotMetadata.model_validate(stored_slot_metadata),
        [holders[newest][rank] for rank in range(newest[2])],
        {key[3]: (slots, slot) for key, (_, _, slots, slot) in local.items() if key[:3] == newest},
    )


def newest_fragment(shm: ShmDirectory, peers: Group, accepts: Accepts) -> tuple[int, list[int]]:
    """The newest step that any rank holds, or 0, and the ranks of its job that left nothing on these machines."""
    mine = max(((step, world_size) for step, _, world_size, _ in whole_slots(shm, accepts)), default=(0, 0))
    newest, ranks = zip(*peers.gather_json([mine, shm.ranks()]), strict=True)
    step, world_size = max(newest)
    return step, sorted(set(range(world_size)).difference(*ranks))


def whole_slots(
    shm: ShmDirectory, accepts: Accepts | None = None
) -> dict[tuple[int, str, int, int], tuple[SnapshotMetadata, SlotMetadata, Slots, int]]:
    """By step, job, world size and rank."""
    found = {}
    for rank in shm.ranks() if shm.exists() else ():
        if metadata := shm.metadata(rank):
            slots = Slots(shm.rank_folder(rank), metadata.plan.map(rank), getattr(torch, metadata.dtype))
            for slot, slot_metadata in slots.committed().items():
                if accepts is None or accepts(metadata, slot_metadata):
                    found[slot_metadata.step, slot_metadata.job, metadata.plan.layout.world_size, rank] = (
                        metadata,
                        slot_metadata,
                        slots,
                        slot,
                    )
    return found
