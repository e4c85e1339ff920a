"""The one way to save: write every file, agree that all are durable, commit, and only then rotate."""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict

import torch

from plait.checkpoint import upkeep
from plait.checkpoint.blocks import record_of
from plait.checkpoint.catalog import Folder, final_name, working_name
from plait.checkpoint.contents import Holdings, Item, list_items, model_dtype, plan_files
from plait.checkpoint.description import describe_as
from plait.checkpoint.faults import StoreError
from plait.checkpoint.manifest import BLOCK_BYTES, MARK, Manifest, Part, StoredFile, StoredTensor
from plait.checkpoint.owned import Owned
from plait.checkpoint.progress import Progress
from plait.checkpoint.settings import SaveSettings
from plait.checkpoint.store import Store
from plait.checkpoint.team import broadcast, elect_keeper, together
from plait.checkpoint.tensor_file import DTYPES, Entry, index_name, make_index, safetensors_name, torch_name
from plait.checkpoint.write import Sources, write_files
from plait.errors import Notify, PlaitError
from plait.layout.shard_map import Extent
from plait.layout.shard_plan import ShardPlan
from plait.parallel.group import Group


def save_checkpoint(
    store: Store,
    settings: SaveSettings,
    plan: ShardPlan,
    dtype: torch.dtype,
    progress: Progress,
    model_files: Mapping[str, bytes],
    peers: Group,
    owned: Mapping[int, Owned],
    notify: Notify,
) -> None:
    """A collective. Each process gives the data of any of the plan's ranks; together they must give each once."""
    began, step = time.monotonic(), progress.step
    draft = _Draft(settings, plan, safetensors_name(dtype), progress, model_files, peers, owned)
    for wait in (*store.retry_waits, None):
        try:
            keeper = elect_keeper(store, peers)
            if is_new := not upkeep.is_saved(store, progress, keeper, peers, notify):
                upkeep.clear_unfinished(store, step, keeper, peers)
                name = together(peers, lambda: working_name(store, step))[peers.index]
                draft.store_in(Folder(store, name), keeper)
            break
        except StoreError as error:
            failure = f"could not save step {step} in {store.location} ({error})"
            if wait is None or any(peers.gather_json(time.monotonic() - began + wait > settings.save_timeout)):
                remedy = "Check the store" if store.is_remote else "Free some space or mend the disk"
                raise StoreError(
                    f"{failure}. Earlier checkpoints stand. {remedy}, and run the command again."
                ) from None
            notify(f"{failure}; trying again in {wait:g} s")
            time.sleep(wait)
    if settings.save_total_limit:
        try:
            upkeep.rotate(store, step, settings.save_total_limit, keeper, peers)
        except StoreError as error:
            notify(f"could not remove an old checkpoint ({error}); the next save will try again")
    path = store.describe(final_name(step))
    notify(f"saved {path} in {time.monotonic() - began:.1f} s" if is_new else f"{path} is already saved")


class _Draft:
    """A checkpoint that every process has planned alike, and that none has written yet."""

    def __init__(
        self,
        settings: SaveSettings,
        plan: ShardPlan,
        precision: str,
        progress: Progress,
        model_files: Mapping[str, bytes],
        peers: Group,
        owned: Mapping[int, Owned],
    ) -> None:
        self.plan, self.precision, self.progress, self.peers = plan, precision, progress, peers
        self.sources = Sources(owned.values(), progress.extras if peers.index == 0 else {})
        self.extras = _agree_on_extras(progress, peers)
        self.holdings = _agree_on_holdings(plan, self.sources, peers)
        items = [*list_items(settings, plan, precision, _agree_on_ema(owned, peers))]
        items += [Item("model", entry, entry.key, "master") for entry in self.extras]
        self.files = plan_files(items, self.holdings, peers.size)
        self.tensors: dict[Part, dict[str, StoredTensor]] = defaultdict(dict)
        for file in self.files:
            self.tensors[file.part] |= file.tensors
        stored_dtype = torch_name(DTYPES[model_dtype(settings, precision)])
        self.description = _agree_on_files(describe_as(model_files, stored_dtype), peers)
        # Every disk gets these, so that each machine can tell on its own what the run is.
        self.small_files = self.description | {index_name(p): make_index(t, MARK) for p, t in self.tensors.items()}

    def store_in(self, folder: Folder, keeper: bool) -> None:
        names = [*self.small_files, *(file.name for file in self.files)]
        try:
            together(self.peers, lambda: self._begin(folder, names) if keeper else None)
            written = together(self.peers, lambda: self._write(folder))
            together(self.peers, lambda: folder.sync(names) if keeper else None)
        except StoreError:
            if keeper:
                with suppress(OSError):  # Give a full disk its space back.
                    Folder(folder.store, folder.name).clear()
            raise
        files = {name: StoredFile(**record) for records in written for name, record in records.items()}
        manifest = broadcast(self.peers, self._manifest(files).encode() if self.peers.index == 0 else b"", 0)
        together(self.peers, lambda: folder.commit(manifest, self.progress.step) if keeper else None)

    def _begin(self, folder: Folder, names: list[str]) -> None:
        folder.begin(names)
        for name, data in self.small_files.items():
            folder.store.put(folder.path(name), data)

    def _write(self, folder: Folder) -> dict[str, dict[str, object]]:
        written = write_files(folder, self.files, self.sources, self.holdings, self.peers)
        sizes = folder.store.files(folder.name) if written else {}
        for name, file in written.items():
            if sizes.get(name) != file.size:  # Rotation is about to trust this checkpoint.
                raise OSError(f"{name} was removed or changed while it was written")
        return {name: file.model_dump() for name, file in written.items()}

    def _manifest(self, tensor_files: dict[str, StoredFile]) -> Manifest:
        files = tensor_files | {name: record_of(data) for name, data in self.small_files.items()}
        return Manifest(
            step=self.progress.step,
            saved_at=time.time(),
            precision=self.precision,
            layout=asdict(self.plan.layout),
            trainer=self.progress.trainer,
            description=tuple(self.description),
            extras=tuple(entry.key for entry in self.extras),
            block_bytes=BLOCK_BYTES,
            files=dict(sorted(files.items())),
            tensors=self.tensors,
        )


def _agree_on_extras(progress: Progress, peers: Group) -> list[Entry]:
    def describe() -> tuple[int, list[object]]:
        extras = progress.extras if peers.index == 0 else {}
        return progress.step, [(name, safetensors_name(it.dtype), tuple(it.shape)) for name, it in extras.items()]

    steps, extras = zip(*together(peers, describe), strict=True)
    if len(set(steps)) > 1:
        raise PlaitError(f"nothing was saved, because the ranks stand at different steps: {sorted(set(steps))}")
    return [Entry(name, dtype, tuple(shape)) for name, dtype, shape in extras[0]]


def _agree_on_holdings(plan: ShardPlan, sources: Sources, peers: Group) -> Holdings:
    holdings = defaultdict(list)
    for process, extents in enumerate(peers.gather_json(sources.extents)):
        for extent in map(Extent._make, extents):
            holdings[extent.name].append((process, extent))
    for name, spec in plan.tensors.items():
        extents = [extent for _, extent in holdings[name] if extent.size]
        if sum(extent.size for extent in extents) != spec.numel or len({it.start for it in extents}) < len(extents):
            raise PlaitError(f"nothing was saved, because some rank's share of {name} is missing, or was given twice")
    return holdings


def _agree_on_ema(owned: Mapping[int, Owned], peers: Group) -> bool:
    mine = ["ema" in share.rows for share in owned.values() if share.extents]
    answers = {answer for answers in peers.gather_json(mine) for answer in answers}
    if len(answers) > 1:
        raise PlaitError("nothing was saved, because only some of the ranks have an EMA")
    return True in answers


def _agree_on_files(files: dict[str, bytes], peers: Group) -> dict[str, bytes]:
    """The first process's files. Another machine's copy of the model may differ."""
    mine = {name: record_of(data).checksums for name, data in files.items()}
    first = peers.gather_json(mine)[0]
    return {name: broadcast(peers, files[name] if mine.get(name) == sums else b"", 0) for name, sums in first.items()}
