"""Filling a rank's share of the training state from one checkpoint."""

from collections.abc import Callable, Mapping

import torch

from plait.checkpoint.contents import MOMENTS
from plait.checkpoint.dither import dither
from plait.checkpoint.manifest import Manifest, StoredTensor
from plait.checkpoint.owned import Owned, held, whole
from plait.checkpoint.pool import Pooled, check_files
from plait.checkpoint.progress import Progress
from plait.checkpoint.read import Want, fill_together
from plait.checkpoint.tensor_file import DTYPES
from plait.errors import Notify, PlaitError
from plait.layout.shard_plan import ShardPlan
from plait.layout.specs import TensorSpec
from plait.parallel.group import Group


def load_state(pooled: Pooled, plan: ShardPlan, owned: Owned, peers: Group, notify: Notify) -> Progress:
    manifest = pooled.manifest
    _check_fit(pooled, plan.tensors)
    tensor_files = {tensor.file for part in manifest.tensors.values() for tensor in part.values()}
    check_files(pooled, [file for file in manifest.files if file not in tensor_files], peers)
    stored = {name: manifest.tensors["model"][name] for name in manifest.extras}
    extras = {name: torch.empty(it.shape, dtype=DTYPES[it.dtype]) for name, it in stored.items()}
    wants = [Want(it, whole(name, it.numel), extras[name].view(-1)) for name, it in stored.items()]
    fill_together(pooled, wants + _wants(manifest, owned), peers)
    for extent in owned.extents:
        for row in owned.rows:
            if _stored_row(manifest, extent.name, row) is None:
                held(owned.rows[row], extent).zero_()
        if _lost_its_masters(manifest, extent.name, owned.dtype):
            dither(owned.rows["master"], extent, owned.dtype, manifest.step)
    if losses := manifest.losses + _newly_trained(manifest, plan):
        notify(f"{pooled.name} is lossy, so this resume is not exact: {'; '.join(losses)}")
    if "ema" in owned.rows and "ema" not in manifest.tensors:
        notify(f"step {manifest.step} has no EMA, which therefore starts from its weights")
    return Progress(manifest.step, manifest.trainer, extras)


def _wants(manifest: Manifest, owned: Owned) -> list[Want]:
    wants = [
        Want(stored, extent, buffer)
        for row, buffer in owned.rows.items()
        for extent in owned.extents
        if (stored := _stored_row(manifest, extent.name, row))
    ]
    weights = manifest.best_weights
    return wants + [Want(weights[extent.name], extent, owned.frozen) for extent in owned.frozen_extents]


def _stored_row(manifest: Manifest, name: str, row: str) -> StoredTensor | None:
    parts = manifest.tensors
    if row in MOMENTS:
        return parts.get("optimizer", {}).get(f"{name}/{row}")
    ema = parts.get("ema", {}).get(name) if row == "ema" else None
    return ema or parts.get("master_weights", {}).get(name) or parts["model"][name]


def _lost_its_masters(manifest: Manifest, name: str, dtype: torch.dtype) -> bool:
    """Whether a tensor was in mid-training, and goes on in the 16-bit type that is all that is left of it."""
    weights = _stored_row(manifest, name, "master")
    was_trained = _stored_row(manifest, name, "exp_avg") is not None
    return weights is not None and was_trained and DTYPES[weights.dtype] == dtype != torch.float32


def _newly_trained(manifest: Manifest, plan: ShardPlan) -> list[str]:
    names = [name for name in plan.tensors if name not in plan.frozen and not _stored_row(manifest, name, "exp_avg")]
    if not names or "optimizer" not in manifest.tensors:
        return []
    return [f"{len(names)} tensors, such as {names[0]}, were frozen then, so their Adam moments start from zero"]


def _check_fit(pooled: Pooled, specs: Mapping[str, TensorSpec]) -> None:
    if differences := tensor_differences(pooled.manifest.parameters, specs, ignore=lambda name: False):
        raise PlaitError(
            f"{pooled.name} holds another model: {differences}. Give the model that it was trained from, or use a new "
            "--output-dir."
        )


def tensor_differences(
    stored: Mapping[str, StoredTensor], specs: Mapping[str, TensorSpec], ignore: Callable[[str], bool]
) -> str:
    found = {
        "it lacks": [name for name in specs if name not in stored],
        "it has the unexpected": [name for name in stored if name not in specs and not ignore(name)],
        "it has the wrong shape for": [
            f"{name} ({list(stored[name].shape)}, not {list(spec.shape)})"
            for name, spec in specs.items()
            if name in stored and stored[name].shape != tuple(spec.shape)
        ],
    }
    return "; ".join(
        f"{kind} {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for kind, names in found.items()
        if names
    )
