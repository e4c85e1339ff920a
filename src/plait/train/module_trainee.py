"""Any other Hugging Face causal language model in the loop: its own class, bound as `plait.Engine` binds a module."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from plait.checkpoint.pretrained import check_model
from plait.checkpoint.progress import Progress
from plait.checkpoint.team import together
from plait.errors import PlaitError
from plait.layout.degrees import AXES, DATA_AXES, Layout
from plait.layout.shard_plan import ShardPlan
from plait.model import hf_class
from plait.model.families import FAMILIES
from plait.model.hf_loss import CausalLoss, Document, group_by_length, unpack
from plait.model.source import read_config
from plait.optim.buffers import DTYPES, FlatBuffers
from plait.optim.module import BoundModule, parameter_specs, take_first_ranks_weights
from plait.parallel.mesh import Mesh
from plait.train.config import TrainConfig
from plait.train.core import Core, Saving
from plait.train.job import Job
from plait.train.trainee import MicroBatches, Notify


class ModuleTrainee:
    def __init__(self, job: Job, mesh: Mesh, saving: Saving, notify: Notify) -> None:
        config, dtype = job.config, DTYPES[job.precision]
        self.job, self._notify, self._is_updating = job, notify, False
        self.model = hf_class.build_empty(job.model_folder, dtype)
        if config.recompute:
            hf_class.recompute_layers(self.model)
        self.flops_per_token = hf_class.training_flops(self.model, config.seq_len)
        self._short_length = hf_class.short_length(self.model.config)
        specs = parameter_specs(self.model, lambda parameter: parameter.requires_grad)
        plan = ShardPlan(specs, job.layout, job.bucket_size)
        self.core = Core(plan, dtype, mesh, saving, notify, overlap=config.overlap)

    @staticmethod
    def check(config: TrainConfig, layout: Layout, folder: Path, has_weights: bool, notify: Notify) -> int:
        if axis := next((axis for axis in AXES if axis not in DATA_AXES and layout.size(axis) > 1), None):
            raise PlaitError(
                f"--{axis} is for the {', '.join(FAMILIES)} families; "
                f"a {read_config(folder)['model_type']} model trains with --dp and --sharding"
            )
        model_config = hf_class.load_config(folder)
        hf_class.check_length(model_config, config.seq_len, notify)
        if has_weights:
            check_model(folder, {}, ignore=lambda name: True)
        if getattr(model_config.get_text_config(), "num_experts_per_tok", None):
            notify("the loss is the cross entropy alone: no term is added to balance the experts")
        return int(model_config.get_text_config().vocab_size)

    def restore(self) -> Progress | None:
        mesh, config, folder = self.core.mesh, self.job.config, self.job.model_folder
        initial: dict[str, Tensor] = {}

        def read() -> None:
            if mesh.rank == 0 and config.from_scratch:
                initial.update(hf_class.random_weights(folder, config.seed))
            elif mesh.rank == 0:
                initial.update(hf_class.stored_weights(folder, self._notify))

        def initialise(buffers: FlatBuffers) -> None:
            together(mesh.control, read)
            take_first_ranks_weights(initial, mesh, buffers)

        resumed = self.core.restore(initialise)
        self.bound = BoundModule(self.model, self.core.overlap, resumed.extras if resumed else initial)
        self._loss = CausalLoss(self.model, mesh.device, self.core.timeline)
        return resumed

    def run(self, micro_batches: MicroBatches, scale: float | None) -> Tensor:
        timeline = self.core.timeline
        if self._is_updating:  # The loop has made the update since it asked what was used.
            self.bound.after_update()
            self._is_updating = False
        self.model.train(scale is not None)
        with timeline.span("data"):
            passes = self._forward_passes(micro_batches)
        total = torch.zeros((), dtype=torch.float64, device=self.core.mesh.device)
        for documents in passes:
            self._seed_dropout(documents[0])
            backward = None if scale is None else partial(self._backward, scale, documents is passes[-1])
            total += self._loss(documents, backward)
        return total

    def used(self) -> Collection[str]:
        self._is_updating = True
        return self.bound.before_update()

    def extras(self) -> dict[str, Tensor]:
        return self.bound.extras()

    def _forward_passes(self, micro_batches: MicroBatches) -> list[list[Document]]:
        batches = [list(unpack(samples)) for samples in micro_batches]
        trained = [[document for document in documents if document.is_trained] for documents in batches]
        passes = [group for documents in trained for group in group_by_length(documents, self._short_length)]
        # With no target at all, the gradient is zero rather than absent, and momentum and decay still apply.
        return passes or [documents[:1] for documents in batches if documents][:1]

    def _seed_dropout(self, first: Document) -> None:
        """Masks depend on the samples and not on the run's history, so a resume draws the same ones."""
        device = self.core.mesh.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(xxhash.xxh3_64_intdigest(repr((self.job.config.seed, first.origin)).encode()))

    def _backward(self, scale: float, is_last_batch: bool, loss: Tensor, owed: Tensor | None, last: bool) -> None:
        with self.core.timeline.span("backward", chunk=0):
            self.bound.backward(loss * scale if owed is None else loss * scale + owed, last=last and is_last_batch)
