"""Plait's sharded update, overlap and saving, for any module in the user's own loop."""

import atexit
import gc
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from plait.checkpoint.flash.settings import FlashSettings
from plait.checkpoint.team import together
from plait.errors import PlaitError
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.optim.buffers import DTYPES
from plait.optim.module import BoundModule, parameter_specs, take_first_ranks_weights
from plait.optim.module_tensors import buffer_places, check_bindable, plain_parameters
from plait.parallel.mesh import Mesh
from plait.train import run_folder
from plait.train.core import Core, Saving
from plait.train.launch import outside_world_size
from plait.train.rendezvous import claim_device, join_outside_job
from plait.train.user_optimizer import UserOptimizer


@dataclass(frozen=True)
class StepResult:
    """The same on every rank. It is no tuple, so that it can gain fields."""

    loss: float
    """The sum of the step's losses, averaged over the ranks."""
    grad_norm: float
    """Before clipping."""
    skipped: bool
    """Whether the loss or gradient was not finite, so that nothing was updated."""


class Engine:
    """Trains `model` on every rank of the job, and resumes from `output_dir` if that holds a run.

    `optimizer` is only read, for its parameter groups. Step `scheduler` yourself, once after each `step()`. The state
    is divided over `sharding` ranks (default: all) and copied across the rest. `saving` takes the checkpoint and
    snapshot settings of `plait train`, such as `save_steps=100`. All ranks must make, step and close it together.
    """

    state: dict[str, Any]
    """Your own JSON, such as a place in the data. Rank 0's is saved as it stands at `step()`."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.AdamW,
        *,
        scheduler: LRScheduler | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        max_grad_norm: float | None = None,
        precision: Literal["bf16", "fp16", "fp32"] | None = None,
        device: Literal["cuda", "cpu"] | None = None,
        sharding: int | None = None,
        overlap: bool = True,
        bucket_size: int | None = None,
        timeout: float = 1800.0,
        **saving: Any,
    ) -> None:
        check_bindable(model)
        parameters = plain_parameters(model)
        self._optimizer = UserOptimizer(optimizer, scheduler, parameters)
        settings, dtype = _saving_settings(saving, output_dir), _choose_dtype(precision, parameters)
        _check_positive(
            max_grad_norm=max_grad_norm or None, sharding=sharding, bucket_size=bucket_size, timeout=timeout
        )
        self._max_grad_norm = max_grad_norm
        chosen = _choose_device(device, parameters)
        layout = _choose_layout(_join_job(), sharding)
        trained = {parameters[name] for name in self._optimizer.trained}
        bucket_size = bucket_size or (1 << 25 if chosen.type == "cuda" else 1 << 22)
        plan = ShardPlan(parameter_specs(model, trained.__contains__), layout, bucket_size)
        self._mesh = mesh = Mesh(layout, chosen, timeout)
        with ExitStack() as held, tempfile.TemporaryDirectory() as scratch:
            _check_ranks_agree(model, plan, dtype, settings, mesh)
            where = None
            if output_dir is not None:
                folder = Path(output_dir).expanduser().absolute()
                together(mesh.control, lambda: None if mesh.rank else held.enter_context(run_folder.locked(folder)))
                identity = _digest(sorted((spec.name, spec.shape) for spec in plan.tensors.values()))
                where = Saving(settings, folder, identity, _model_files(model, Path(scratch)), lambda step: None)
            self._core = Core(plan, dtype, mesh, where, self._notify, overlap=overlap)
            held.callback(self._core.abandon)
            resumed = self._core.restore(partial(take_first_ranks_weights, parameters, mesh))
            self._step_count = self._first_step = self._core.progress.step
            self._optimizer.fast_forward(self.step_count)
            self._bound = BoundModule(model, self._core.overlap, resumed.extras if resumed else {})
            held.callback(self._bound.unhook)
            self._held: ExitStack | None = held.pop_all()
        self._take_up(resumed.trainer if resumed else {})
        self._loss = torch.zeros((), dtype=torch.float64, device=chosen)

    @property
    def step_count(self) -> int:
        """The steps made so far, those before a resume and skipped ones included."""
        return self._step_count

    @property
    def rank(self) -> int:
        return self._mesh.rank

    @property
    def world_size(self) -> int:
        return self._mesh.world.size

    @property
    def device(self) -> torch.device:
        return self._mesh.device

    def backward(self, loss: Tensor, *, accumulate: bool = False) -> None:
        """Add the gradient of `loss`, averaged over the ranks. Say `accumulate` if the step has more to add."""
        self._check_open()
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise PlaitError("backward() takes a loss of one element, computed from the model with gradients on")
        share = loss.float().reshape(()) / self.world_size
        self._bound.backward(share * self._core.loss_scale.value, last=not accumulate)
        self._loss += share.detach().to(self.device)

    def step(self) -> StepResult:
        """Clip, update, clear the gradients, and save if that is due."""
        self._check_open()
        core, groups, state = self._core, self._optimizer.groups(self.step_count), _as_json(self.state)
        if core.vault and self.step_count == self._first_step and self._optimizer.has_unknown_scheduler:
            self._notify(
                "warning: the optimizer has a scheduler, which starts over on a resume unless given as scheduler="
            )
        used = self._bound.before_update()
        outcome = core.update(groups, self._loss, self._max_grad_norm, used=used)
        self._bound.after_update()
        self._loss.zero_()
        core.timeline.drain()
        result = StepResult(outcome.loss, outcome.grad_norm, outcome.skipped)
        self._step_count += 1
        record = {"step": self.step_count, **asdict(result)}
        saved = {"user": state, "frozen": sorted(core.buffers.plan.frozen)}
        core.end_step(record, saved, self._bound.extras() if core.vault else {})
        return result

    def close(self) -> None:
        """Save the last step, wait until it is on disk, and leave the model an ordinary module."""
        if self._held is None:
            return
        with self._held:
            self._held = None
            self._core.overlap.finish_reduction()  # Some ranks may have begun a step that never came.
            self._core.finish()
            self._bound.release()
        self._mesh.close()
        del self._core, self._bound
        gc.collect()  # The buffers lie in reference cycles, and whatever comes next may need their memory.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        elif self._held is not None:  # The other ranks may be anywhere, so no collective is safe.
            held, self._held = self._held, None
            held.close()

    def _take_up(self, saved: Mapping[str, Any]) -> None:
        self.state = _as_json(saved.get("user", {}))
        # What was frozen until now has no moments, so its bias correction starts with them.
        counts = self._core.adamw.counts()
        self._core.adamw.load_counts(counts | {"others": counts["others"] | dict.fromkeys(saved.get("frozen", ()), 0)})

    def _check_open(self) -> None:
        if self._held is None:
            raise PlaitError("this engine is closed; make a new one to train on")

    def _notify(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)


def _saving_settings(saving: Mapping[str, Any], output_dir: object) -> FlashSettings:
    try:
        settings = FlashSettings.parse({key: str(it) if isinstance(it, Path) else it for key, it in saving.items()})
    except PlaitError as error:  # It speaks of flags.
        message = str(error).replace("see --help", "see help(plait.Engine)")
        raise PlaitError(re.sub(r"--([\w-]+)", lambda flag: flag[1].replace("-", "_"), message)) from None
    if output_dir is None and settings != FlashSettings():
        raise PlaitError(f"with no output_dir nothing is saved or resumed; give one, or drop {', '.join(saving)}")
    return settings


def _check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value <= math.inf:
            raise PlaitError(f"{name}={value!r} must be above 0")


def _choose_dtype(precision: str | None, parameters: Mapping[str, Tensor]) -> torch.dtype:
    found = {parameter.dtype for parameter in parameters.values()}
    if precision in DTYPES:
        return DTYPES[precision]
    if precision is None and len(found) == 1 and found <= set(DTYPES.values()):
        return found.pop()
    cause = f"precision={precision!r} is unknown" if precision else f"the model holds {sorted(map(str, found))}"
    raise PlaitError(f"{cause}; set precision to one of {', '.join(DTYPES)}, which all parameters then take")


def _choose_device(kind: str | None, parameters: Mapping[str, Tensor]) -> torch.device:
    found = {parameter.device for parameter in parameters.values()}
    if kind is None and len(found) > 1:
        raise PlaitError('the model lies on several devices; put it on one, or pass device="cuda"')
    own = found.pop()
    kind = kind or own.type
    if kind not in ("cuda", "cpu") or (kind == "cuda" and not torch.cuda.is_available()):
        raise PlaitError(f'cannot train on {kind!r} here; device is "cpu" or, where torch sees a GPU, "cuda"')
    # A loop written for one process puts every rank's model on the first GPU. One that made its own group knows better.
    if kind == own.type == "cuda" and (own.index or dist.is_initialized() or outside_world_size() is None):
        torch.cuda.set_device(own)
        return own
    if "SLURM_LOCALID" in os.environ and outside_world_size():
        os.environ.setdefault("LOCAL_RANK", os.environ["SLURM_LOCALID"])
    return claim_device(kind)


def _join_job() -> int:
    """The number of ranks. A default group made here lasts as long as the process, for later engines to share."""
    if not dist.is_initialized() and (outside_world_size() or 1) > 1:
        join_outside_job()
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return dist.get_world_size() if dist.is_initialized() else 1


def _choose_layout(world_size: int, sharding: int | None) -> Layout:
    sharding = sharding or world_size
    if world_size % sharding:
        raise PlaitError(
            f"sharding={sharding} does not divide the job's {world_size} ranks; change it, or leave it out"
        )
    return Layout(dp=world_size // sharding, sharding=sharding)


def _check_ranks_agree(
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


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(value).encode())


def _model_files(model: nn.Module, folder: Path) -> dict[str, Path]:
    """With its config beside it, the checkpoint of a Hugging Face model opens with `from_pretrained`."""
    model, modeling = getattr(model, "_orig_mod", model), sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(model, modeling.PreTrainedModel):
        model.config.to_json_file(folder / "config.json")
        if generation := getattr(model, "generation_config", None):
            generation.to_json_file(folder / "generation_config.json")
    return {path.name: path for path in folder.iterdir()}


def _as_json(state: object) -> Any:
    """A copy, which is checked at every step so that a mistake shows long before a resume."""
    try:
        if (copy := json.loads(json.dumps(state, allow_nan=False))) == state:
            return copy
    except (TypeError, ValueError, RecursionError):
        pass
    raise PlaitError("engine.state would not come back as it is; keep to string keys, lists, text and finite numbers")
