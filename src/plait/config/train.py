"""Every setting of `plait train`."""

import math
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from plait.config.base import Settings
from plait.config.data import DataSettings
from plait.config.snapshot import FlashSettings
from plait.config.tuning import TuningSettings
from plait.errors import PlaitError
from plait.layout.degrees import AXES, Layout

Beta = Annotated[float, Field(ge=0, lt=1)]
Scheduler = Literal["constant", "linear", "cosine", "wsd"]
ScheduleName = Literal["1f1b", "interleaved", "zero-bubble"]


class OptimizerSettings(Settings):
    """Optimizer."""

    learning_rate: NonNegativeFloat = 5e-5
    """The peak rate."""
    lr_scheduler_type: Scheduler = "linear"
    """How the rate falls after the warm-up; wsd holds it, and then falls along a cosine."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises from 0."""
    decay_steps: PositiveInt | None = None
    """Steps over which wsd falls (default: the last tenth)."""
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    """The share of the peak rate that the fall ends at."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decay. Norms and biases have none."""
    adam_beta1: Beta = 0.9
    """Decay of the gradient's average."""
    adam_beta2: Beta = 0.999
    """Decay of the squared gradient's average."""
    adam_epsilon: PositiveFloat = 1e-8
    """Added to the update's denominator."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the whole model's gradient to this norm; 0 turns clipping off."""


class ExpertSettings(Settings):
    """Balancing experts."""

    router_aux_loss_coef: float | None = Field(None, ge=0, allow_inf_nan=False)
    """Weight of the balancing term (default: the config's, with --from-scratch or its output_router_logits; else 0)."""
    router_bias_update_rate: float | None = Field(None, ge=0, allow_inf_nan=False)
    """How far a step moves DeepSeek's balancing bias (default: 0.001 with --from-scratch, else 0)."""


class LayoutSettings(Settings):
    """Parallelism."""

    dp: PositiveInt | None = None
    """Data-parallel replicas, which divide the batch."""
    sharding: PositiveInt | None = None
    """Ranks that divide the batch and the optimizer state. With no degree given, all GPUs do."""
    sharding_stage: int | None = Field(None, ge=1, le=3)
    """ZeRO stage 1 shards the optimizer state, 2 the gradients too, 3 the weights too (default: the first to fit)."""
    offload: bool = False
    """Keep the optimizer state in host memory, and update there."""
    pp: PositiveInt | None = None
    """Pipeline stages, which divide the layers."""
    tp: PositiveInt | None = None
    """Tensor-parallel ranks, which divide each matrix."""
    sep: PositiveInt | None = None
    """Ulysses sequence-parallel ranks, which divide each sequence and the optimizer state."""
    ep: PositiveInt = 1
    """Expert-parallel ranks, which divide the experts. They are taken from dp x sharding x sep, and add no ranks."""
    vpp: PositiveInt = 1
    """Chunks of layers per pipeline stage."""
    schedule: ScheduleName | None = None
    """The pipeline's schedule (default: 1f1b, which is interleaved when vpp is above 1)."""
    pp_split: list[NonNegativeInt] = Field(default_factory=list)
    """Layers in each of the pp x vpp chunks (default: balanced by cost)."""
    overlap: bool = True
    """Reduce gradients and gather parameters while computing. The result is the same either way."""
    bucket_size: PositiveInt | None = None
    """Parameters per collective, at most (default: 33554432 on a GPU, 4194304 on the CPU)."""
    recompute: bool = False
    """Activation checkpointing: keep only each layer's input, and compute the rest again in the backward pass."""

    def layout(self, available: int) -> Layout:
        """The degrees given; with none, sharding over the `available` ranks."""
        given = {str(axis): degree for axis in AXES if (degree := getattr(self, axis))} or {"sharding": available}
        layout = Layout(**given, vpp=self.vpp if given.get("pp", 1) > 1 else 1, ep=self.ep)
        if layout.expert_ranks % layout.ep:
            raise PlaitError(
                f"--ep {layout.ep} adds no ranks, so it must divide dp x sharding x sep, which is "
                f"{layout.expert_ranks}; use --ep {math.gcd(layout.ep, layout.expert_ranks)}, or give more ranks, as "
                f"with --sharding {layout.sharding * layout.ep // math.gcd(layout.ep, layout.expert_ranks)}"
            )
        return layout

    @property
    def schedule_name(self) -> ScheduleName:
        return self.schedule or ("interleaved" if self.vpp > 1 else "1f1b")


class MonitorSettings(Settings):
    """Watching the run."""

    eval_steps: NonNegativeInt = 0
    """Evaluate every this many steps; with data to evaluate on, the last step always is."""
    report_to: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Send the metrics to these trackers too."""
    profile: bool = False
    """Write trace.json, which Perfetto and Chrome open."""
    profile_steps: list[PositiveInt] = Field(default_factory=list)
    """The first and last step to trace (default: the eight after the first)."""


class TrainConfig(
    DataSettings, OptimizerSettings, TuningSettings, ExpertSettings, LayoutSettings, FlashSettings, MonitorSettings
):
    """The run."""

    model: str | None = None
    """A Hugging Face model's folder or Hub id (owner/name[#revision]). A run that resumes can do without."""
    output_dir: Path
    """The run's folder. The same command again resumes from it."""
    from_scratch: bool = False
    """Take only the model's config and tokenizer, and start from random weights."""
    max_steps: PositiveInt | None = None
    """The length of the run in steps. It overrides --num-train-epochs."""
    num_train_epochs: PositiveFloat = 1.0
    """The length of the run in passes over the data."""
    stop_at_step: PositiveInt | None = None
    """Save and exit at this step, leaving the learning-rate schedule as it is."""
    global_batch_size: PositiveInt = 32
    """Sequences per step, over all ranks."""
    micro_batch_size: PositiveInt | None = None
    """Most sequences per forward pass (default: up to 8192 tokens on a GPU, 1024 on the CPU; 1 in a pipeline)."""
    precision: Literal["bf16", "fp16", "fp32", "fp8"] | None = None
    """fp8 is bf16 with the blocks' matmuls in 8 bits (default: bf16 on a GPU, fp16 before Ampere, fp32 on the CPU)."""
    device: Literal["cuda", "cpu"] | None = None
    """Where to train (default: cuda if there is a GPU)."""
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits every time. The CPU always does."""
    cuda_graphs: bool = True
    """Run micro-batches as CUDA graphs, where they are too small to keep a GPU busy otherwise."""
    max_restarts: NonNegativeInt = 0
    """Resume by itself this many times after a rank dies. Under torchrun, give torchrun this flag."""
    ddp_timeout: PositiveFloat = 1800.0
    """Seconds that a rank waits for the others in a collective."""

    @field_validator("output_dir", mode="before")
    @classmethod
    def _local_folder(cls, value: object) -> object:
        if "://" in str(value):
            raise ValueError("the run's folder must be local; give the URL as --checkpoint-dir")
        return Path(value).expanduser() if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _check_monitoring(self) -> Self:
        if self.eval_steps and not (self.eval_data or self.eval_share):
            raise ValueError("--eval-steps needs something to evaluate on: add --eval-data or --eval-share")
        if len(self.profile_steps) > 2 or self.profile_steps != sorted(self.profile_steps):
            raise ValueError("--profile-steps takes the first and the last step to trace, such as 10 12")
        return self

    def layout_for_world(self, world_size: int) -> Layout:
        layout = self.layout(world_size)
        if layout.world_size != world_size:
            raise PlaitError(
                f"the job has {world_size} ranks, but dp x sharding x pp x tp x sep is {layout.world_size}; "
                "change the degrees or the number of processes"
            )
        return layout


def default_micro_batch_size(device: str, layout: Layout, seq_len: int) -> int:
    """Enough tokens to keep the device busy; but a pipeline's bubble shrinks with the number of micro-batches."""
    return 1 if layout.pp > 1 else max(1, (8192 if device == "cuda" else 1024) // seq_len)


def default_bucket_size(device: str) -> int:
    return 1 << 25 if device == "cuda" else 1 << 22
