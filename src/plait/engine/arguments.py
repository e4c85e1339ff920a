"""What `plait.Engine` makes of its arguments: what is chosen, and what is refused."""

import atexit
import math
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from plait.checkpoint.format.source_map import SOURCE_MAP, Shapes, Trace, Traced
from plait.config.snapshot import FlashSettings
from plait.errors import PlaitError
from plait.launch.launcher import outside_world_size
from plait.launch.rendezvous import claim_device, join_outside_job
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.parallel.mesh import Mesh
from plait.state.buffers import DTYPES
from plait.state.module_tensors import buffer_places


def saving_settings(saving: Mapping[str, Any], output_dir: object) -> FlashSettings:
    try:
        settings = FlashSettings.parse({key: str(it) if isinstance(it, Path) else it for key, it in saving.items()})
    except PlaitError as error:  # It speaks of flags.
        message = str(error).replace("see --help", "see help(plait.Engine)")
        raise PlaitError(re.sub(r"--([\w-]+)", lambda flag: flag[1].replace("-", "_"), message)) from None
    if output_dir is None and settings != FlashSettings():
        raise PlaitError(f"with no output_dir nothing is saved or resumed; give one, or drop {', '.join(saving)}")
    return settings


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value <= math.inf:
            raise PlaitError(f"{name}={value!r} must be above 0")


def choose_dtype(precision: str | None, parameters: Mapping[str, Tensor]) -> torch.dtype:
    found = {parameter.dtype for parameter in parameters.values()}
    if precision in DTYPES:
        return DTYPES[precision]
    if precision is None and len(found) == 1 and found <= set(DTYPES.values()):
        return found.pop()
    cause = f"precision={precision!r} is unknown" if precision else f"the model holds {sorted(map(str, found))}"
    raise PlaitError(f"{cause}; set precision to one of {', '.join(DTYPES)}, which all parameters then take")


def choose_device(kind: str | None, parameters: Mapping[str, Tensor]) -> torch.device:
    found = {parameter.device for parameter in parameters.values()}
    if kind is None and len(found) > 1:
        raise PlaitError('the model lies on several devices; put it on one, or pass device="cuda"')
    own = found.pop()
    kind = kind or own.type
    if kind not in ("cuda", "cpu") or (kind == "cuda" and not torch.cuda.is_available()):
        raise PlaitError(f'cannot train on {kind!r} here; device is "cpu" or, where torch sees a GPU, "cuda"')
    # A script written for one process puts every rank's model on GPU 0, so under a launcher that choice is overruled.
    # It stands if the script named another GPU or made its own process group.
    if kind == own.type == "cuda" and (own.index or dist.is_initialized() or outside_world_size() is None):
        torch.cuda.set_device(own)
        return own
    if "SLURM_LOCALID" in os.environ and outside_world_size():
        os.environ.setdefault("LOCAL_RANK", os.environ["SLURM_LOCALID"])
    return claim_device(kind)


def join_job(sharding: int | None) -> Layout:
    """A default group made here lasts as long as the process, for later engines to share."""
    if not dist.is_initialized() and (outside_world_size() or 1) > 1:
        join_outside_job()
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    sharding = sharding or world_size
    if world_size % sharding:
        raise PlaitError(
            f"sharding={sharding} does not divide the job's {world_size} ranks; change it, or leave it out"
        )
    return Layout(dp=world_size // sharding, sharding=sharding)


def check_ranks_agree(
    model: nn.Module, plan: ShardPlan, dtype: torch.dtype, settings: FlashSettings, mesh: Mesh
) -> None:
    buffers = [
        (name, getattr(owner, key).shape, getattr(owner, key).dtype) for name, owner, key in buffer_places(model)
    ]
    intervals = settings.save_steps, settings.flash_steps, settings.slot_count
    if len(set(mesh.control.gather_json(_digest((plan, dtype, buffers, intervals))))) > 1:
        raise PlaitError(
            "the ranks differ in their model's shapes, what is trained, or the engine's settings; make them alike"
        )


def model_files(module: nn.Module) -> dict[str, bytes]:
    """With its config beside it, the checkpoint of a Hugging Face model opens with `from_pretrained`."""
    if (model := _as_pretrained(module)) is None:
        return {}
    files = {"config.json": model.config.to_json_string().encode()}
    if generation := getattr(model, "generation_config", None):
        files["generation_config.json"] = generation.to_json_string().encode()
    if not (dist.is_initialized() and dist.get_rank()):  # Only rank 0's files are saved.
        from plait.model.hf.names import map_saved_names

        if not (names := map_saved_names(model)).is_plain:
            files[SOURCE_MAP] = names.encode()
    return files


def tracer(module: nn.Module) -> Trace | None:
    """It lets a Hugging Face model resume a checkpoint of `plait train`, whose decoder cuts the tensors otherwise."""
    if (model := _as_pretrained(module)) is None:
        return None

    def trace(stored: Shapes) -> Traced:
        from plait.model.hf import names

        return names.trace(model, stored, (), lambda _: None)

    return trace


def _as_pretrained(module: nn.Module) -> Any:
    model, modeling = getattr(module, "_orig_mod", module), sys.modules.get("transformers.modeling_utils")
    return model if modeling and isinstance(model, modeling.PreTrainedModel) else None


def identity(plan: ShardPlan) -> str:
    return _digest(sorted((spec.name, spec.shape) for spec in plan.tensors.values()))


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(value).encode())
