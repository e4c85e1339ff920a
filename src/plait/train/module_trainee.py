"""Any other Hugging Face causal language model in the loop: its own class, on the core of `plait.Engine`."""

from functools import partial
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from plait.checkpoint.coordination import all_or_fail
from plait.checkpoint.format.source_map import Shapes
from plait.checkpoint.hf.pretrained import check_model
from plait.checkpoint.hf.source_tensors import Traced
from plait.checkpoint.trainer_state import TrainerState
from plait.config.train import TrainConfig
from plait.errors import Notify, PlaitError
from plait.hub.download import read_config
from plait.layout.degrees import AXES, DATA_AXES, Layout
from plait.layout.shard_plan import ShardPlan
from plait.model.families import FAMILIES
from plait.model.hf import causal_lm, names
from plait.model.hf.loss import CausalLoss, Document, group_by_length, unpack
from plait.parallel.mesh import Mesh
from plait.state.module import parameter_specs
from plait.state.module_tensors import norms_and_biases
from plait.train.core import Saving
from plait.train.job import Job
from plait.train.module_core import ModuleCore
from plait.train.trainee import MicroBatches


class ModuleTrainee:
    def __init__(self, job: Job, mesh: Mesh, saving: Saving, notify: Notify) -> None:
        config, dtype = job.config, job.dtype
        self.job = job
        self.model = causal_lm.build_empty(job.model_folder, dtype)
        causal_lm.check_reopening(self.model, notify)
        if config.recompute:
            causal_lm.recompute_layers(self.model)
        self.flops_per_token = causal_lm.training_flops(self.model, config.seq_len)
        self._short_length = causal_lm.short_length(self.model.config)
        self.undecayed = norms_and_biases(self.model)
        plan = ShardPlan(parameter_specs(self.model, causal_lm.trained_names(self.model)), job.layout, job.bucket_size)
        self.core = ModuleCore(plan, dtype, mesh, saving, notify, overlap=config.overlap)

    @staticmethod
    def check(config: TrainConfig, layout: Layout, folder: Path, has_weights: bool, notify: Notify) -> int:
        if axis := next((axis for axis in AXES if axis not in DATA_AXES and layout.size(axis) > 1), None):
            raise PlaitError(
                f"--{axis} is for the {', '.join(FAMILIES)} families; "
                f"a {read_config(folder)['model_type']} model trains with --dp and --sharding"
            )
        if config.precision == "fp8":
            raise PlaitError(f"--precision fp8 is for the {', '.join(FAMILIES)} families; use bf16")
        model_config = causal_lm.load_config(folder)
        causal_lm.check_length(model_config, config.seq_len, notify)
        if has_weights:
            check_model(folder, {}, ignore=lambda name: True)
        if getattr(model_config.get_text_config(), "num_experts_per_tok", None):
            notify("the loss is the cross entropy alone: no term is added to balance the experts")
        return int(model_config.get_text_config().vocab_size)

    @staticmethod
    def trace(folder: Path, stored: Shapes | None, notify: Notify) -> Traced:
        model = causal_lm.build_meta(folder)
        frozen = dict(model.named_parameters()).keys() - causal_lm.trained_names(model)
        if stored is None:
            stored = names.saved_shapes(causal_lm.build_meta(folder, with_towers=True))
        return names.trace(model, stored, frozen, notify)

    def restore(self) -> TrainerState | None:
        resumed = self.core.bind(self.model, self._initial_weights)
        self._loss = CausalLoss(self.model, self.core.mesh.device, self.core.timeline, self.job.config.seq_len)
        return resumed

    def run(self, micro_batches: MicroBatches, scale: float | None) -> Tensor:
        self.model.train(scale is not None)
        with self.core.timeline.span("data"):
            passes = self._forward_passes(micro_batches)
        total = torch.zeros((), dtype=torch.float64, device=self.core.mesh.device)
        for documents in passes:
            self._seed_dropout(documents[0])
            backward = None if scale is None else partial(self._backward, scale, documents is passes[-1])
            total += self._loss(documents, backward)
        return total

    def _initial_weights(self) -> dict[str, Tensor]:
        """Rank 0 alone reads them, and all ranks hear of its failure."""
        mesh, config, folder = self.core.mesh, self.job.config, self.job.model_folder
        weights: dict[str, Tensor] = {}

        def read() -> None:
            if mesh.rank == 0 and config.from_scratch:
                weights.update(causal_lm.random_weights(folder, config.seed))
            elif mesh.rank == 0:
                weights.update(causal_lm.stored_weights(folder) | names.stored_buffers(self.model, folder))

        all_or_fail(mesh.control, read)
        return weights

    def _forward_passes(self, micro_batches: MicroBatches) -> list[list[Document]]:
        batches = [list(unpack(samples)) for samples in micro_batches]
        trained = [[document for document in documents if document.is_trained] for documents in batches]
        passes = [group for documents in trained for group in group_by_length(documents, self._short_length)]
        # With no target at all, the gradient is zero rather than absent, and momentum and decay still apply.
        return passes or [documents[:1] for documents in batches if documents][:1]

    def _seed_dropout(self, first: Document) -> None:
        """Masks depend on the samples and not on the run's history, so a resume draws the same ones."""
        seed = xxhash.xxh3_64_intdigest(repr((self.job.config.seed, first.origin)).encode())
        torch.default_generator.manual_seed(seed)  # On a GPU too, it is what drops whole layers.
        if self.core.mesh.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _backward(self, scale: float, is_last_batch: bool, loss: Tensor, owed: Tensor | None, last: bool) -> None:
        scaled = loss * scale if owed is None else loss * scale + owed
        with self.core.timeline.span("backward", chunk=0):
            self.core.bound.backward(scaled, last=last and is_last_batch)
