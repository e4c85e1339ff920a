"""What the loop needs of a model, and Plait's own decoder in that role."""

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from plait.checkpoint.format.regions import Region
from plait.checkpoint.format.source_map import Shapes
from plait.checkpoint.hf.pretrained import are_different, check_model, load_model
from plait.checkpoint.hf.source_tensors import Traced
from plait.checkpoint.trainer_state import TrainerState
from plait.config.train import TrainConfig
from plait.data.batch import MicroBatch
from plait.data.samples import Sample
from plait.errors import Notify, PlaitError
from plait.hub.download import read_config
from plait.layout.degrees import Layout
from plait.layout.shard_plan import ShardPlan
from plait.model import scratch, shapes
from plait.model.decoder import Decoder
from plait.model.families import FAMILIES, read_architecture
from plait.parallel.mesh import Mesh
from plait.pipeline import cuda_graphs
from plait.pipeline.executor import Executor
from plait.pipeline.schedules import build_schedule
from plait.train.core import Core, Saving
from plait.train.job import Job

# Each holds samples by their number in the run, and may be empty. Every rank has equally many.
MicroBatches = Sequence[Mapping[int, Sample]]


class Trainee(Protocol):
    flops_per_token: float
    undecayed: set[str]  # The parameters that are norms or biases.

    def __init__(self, job: Job, mesh: Mesh, saving: Saving, notify: Notify) -> None: ...

    @property
    def core(self) -> Core: ...

    @staticmethod
    def check(config: TrainConfig, layout: Layout, folder: Path, has_weights: bool, notify: Notify) -> int:
        """Refuse what cannot be trained, before any rank starts. Returns the size of the vocabulary."""

    @staticmethod
    def trace(folder: Path, stored: Shapes | None, notify: Notify) -> Traced:
        """How the model takes its weights from the `stored` tensors, or else from those that it would be saved as."""

    def restore(self) -> TrainerState | None:
        """Resume, or else load the initial weights."""

    def run(self, micro_batches: MicroBatches, scale: float | None) -> Tensor:
        """This rank's part of the summed loss. With a `scale`, also add the step's gradient of `scale * loss`."""


def trainee_for(folder: Path) -> type[Trainee]:
    if read_config(folder)["model_type"] in FAMILIES:
        return DecoderTrainee
    from plait.train.module_trainee import ModuleTrainee  # It imports transformers, which takes seconds.

    return ModuleTrainee


class DecoderTrainee:
    def __init__(self, job: Job, mesh: Mesh, saving: Saving, notify: Notify) -> None:
        config, layout, model = job.config, job.layout, read_architecture(read_config(job.model_folder))
        chunk_layers = shapes.assign_layers(model, layout, config.seq_len, config.pp_split)
        plan = ShardPlan(shapes.parameter_specs(model, layout.tp, chunk_layers), layout, job.bucket_size)
        self.job = job
        self.undecayed = {spec.name for spec in plan.parameters if len(spec.tensors[0].shape) == 1}
        self.core = Core(plan, job.dtype, mesh, saving, notify, overlap=config.overlap)
        self.decoder = Decoder(
            model,
            chunk_layers,
            self.core.overlap.weights,
            mesh,
            seq_len=config.seq_len,
            seed=config.seed,
            recompute=config.recompute,
            fp8=job.precision == "fp8",
        )
        replays = config.cuda_graphs and cuda_graphs.is_worthwhile(model, layout, mesh.device, job.dtype, *job.size)
        self._replayer = cuda_graphs.Replayer(self.decoder, self.core.overlap, *job.size) if replays else None
        self.flops_per_token = shapes.training_flops(model, config.seq_len)
        self._schedule = cache(partial(build_schedule, config.schedule_name, layout.pp, layout.vpp))

    @staticmethod
    def check(config: TrainConfig, layout: Layout, folder: Path, has_weights: bool, notify: Notify) -> int:
        model = read_architecture(read_config(folder))
        shapes.check_layout(model, layout)
        specs = shapes.parameter_specs(model, 1, shapes.assign_layers(model, layout, config.seq_len, config.pp_split))
        if config.seq_len > model.max_position_embeddings:
            excess = f"--seq-len {config.seq_len} is above the model's {model.max_position_embeddings} positions"
            if model.rope.rope_type == "dynamic":
                raise PlaitError(f"{excess}, where dynamic rotary scaling would depend on the batch; use another kind")
            notify(f"warning: {excess}")
        if has_weights:
            tensors = {tensor.name: tensor for spec in specs for tensor in spec.tensors}
            check_model(folder, tensors, partial(_is_beside_decoder, read_config(folder)))
            if model.tie_word_embeddings and are_different(folder, shapes.HEAD, shapes.EMBEDDING):
                raise PlaitError(
                    "the model's config ties its embedding to its head, but its files hold two different matrices; "
                    "set tie_word_embeddings to false in its config.json"
                )
        return model.vocab_size

    @staticmethod
    def trace(folder: Path, stored: Shapes | None, notify: Notify) -> Traced:
        model, stored = read_architecture(read_config(folder)), stored or {}
        specs = shapes.parameter_specs(model, 1, [range(model.num_hidden_layers)])
        own = {tensor.name: tensor for spec in specs for tensor in spec.tensors}
        taken = {shapes.HEAD: own[shapes.EMBEDDING]} | own
        regions = {key: (Region.whole(taken[key].name, taken[key].numel),) if key in taken else () for key in stored}
        return Traced(stored, regions, {name: tensor.shape for name, tensor in own.items()})

    def restore(self) -> TrainerState | None:
        config = self.job.config
        if config.from_scratch:
            return self.core.restore(partial(scratch.initialise, self.decoder.model, seed=config.seed))
        return self.core.restore(partial(load_model, self.job.model_folder))

    def run(self, micro_batches: MicroBatches, scale: float | None) -> Tensor:
        if self._replayer and scale is not None:
            return self._replayer.run(micro_batches, scale)
        mesh, overlap = self.core.mesh, self.core.overlap
        multiple, segment = self.decoder.multiple, (mesh.sep.index, mesh.sep.size)
        with self.core.timeline.span("data"):
            batches = [MicroBatch.pack(samples, mesh.device, multiple, segment) for samples in micro_batches]
        if scale is not None:
            overlap.expect(len(batches))
        actions = self._schedule(len(batches), forward_only=scale is None)[mesh.pp.index]
        return Executor(self.decoder, overlap, batches, scale).run(actions)


def _is_beside_decoder(config: Mapping[str, Any], name: str) -> bool:
    """Whether a tensor that the decoder lacks is a part of its own, and not a sign of a config that does not fit."""
    if name == shapes.HEAD or name.endswith("rotary_emb.inv_freq"):
        return True
    if layer := re.match(r"model\.layers\.(\d+)\.", name):  # Some store multi-token prediction as further layers.
        first = read_architecture(config).num_hidden_layers
        return first <= int(layer[1]) < first + (config.get("num_nextn_predict_layers") or 0)
    return not name.startswith(("lm_head.", "model.embed_tokens.", "model.norm."))
