"""What training needs of a model, and the choice between Plait's own decoder and the classes of transformers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from plait.checkpoint.format.source_map import Shapes, Traced
from plait.checkpoint.hf.quantized import quantization
from plait.data.batch import MicroBatches
from plait.device.self_check import Check
from plait.errors import Notify, PlaitError
from plait.hub.download import read_config
from plait.layout.specs import ParameterSpec
from plait.model.decoder_module import DecoderModule
from plait.model.families import NO_FALLBACK, has_family, resolve_config
from plait.model.setup import Setup
from plait.model.wrappers import ALIASES
from plait.parallel.mesh import Mesh
from plait.state.buffers import FlatBuffers
from plait.state.module import BoundModule
from plait.state.reducer import GradientReducer


class TrainModule(Protocol):
    """One rank's share of a model. It holds no weights: those lie in the train state's buffers."""

    specs: tuple[ParameterSpec, ...]  # The train state lays its buffers out from these.
    no_decay: set[str]  # The parameters that are norms or biases.
    flops_per_token: float

    def __init__(self, setup: Setup, mesh: Mesh, notify: Notify) -> None: ...

    @staticmethod
    def check(setup: Setup, has_weights: bool, notify: Notify) -> int:
        """Refuse what cannot be trained, before any rank starts. Returns the size of the vocabulary."""

    @staticmethod
    def trace(setup: Setup, stored: Shapes | None, notify: Notify) -> Traced:
        """How the model takes its weights from the `stored` tensors, or else from those that it would be saved as."""

    @staticmethod
    def self_checks(setup: Setup, rank: int, device: torch.device) -> Iterator[Iterable[Check]]:
        """The trials of its fast paths on a GPU, in rounds. The ranks agree on each round's results before the next."""

    def load_initial(self, buffers: FlatBuffers) -> None:
        """Fill the masters and frozen weights that this rank owns, for a run that resumes nothing."""

    def attach(self, reducer: GradientReducer, extras: Mapping[str, Tensor] | None) -> BoundModule | None:
        """Compute on the reducer's weights from now on. `extras` are an nn.Module's own buffers, if it resumes."""

    def forward_backward(self, micro_batches: MicroBatches, scale: float | None) -> Tensor:
        """This rank's term of the loss, summed over the targets. It adds the gradient of `scale * loss`, if given."""


def train_module_for(setup: Setup) -> type[TrainModule]:
    if setup.decoder_config is not None:
        return DecoderModule
    from plait.model.hf.module import HfModule  # It imports transformers, which takes seconds.

    return HfModule


def choose_module(setup: Setup, has_weights: bool, notify: Notify, resumed: Shapes | None = None) -> tuple[Setup, int]:
    """Settle, before any rank starts, which module trains the model. Also returns the size of its vocabulary.

    That is the decoder, if it has the family and can honour the config and the files. Otherwise it is transformers'
    own class, which has only the data axes and no fp8. `resumed` are the tensors of the state that the run goes on
    from, as far as the source cannot supply them.
    """
    stored, refusal, layout = read_config(setup.model_folder), None, setup.layout
    if has_family(stored):
        try:
            chosen = setup.model_copy(update={"decoder_config": resolve_config(stored)})
            _check_all_are_held(chosen, resumed or {}, notify)
            return chosen, DecoderModule.check(chosen, has_weights, notify)
        except PlaitError as error:
            balances = setup.config.router_aux_loss_coef or setup.config.router_bias_update_rate
            if stored["model_type"] in (*NO_FALLBACK, *ALIASES) or quantization(stored) or balances:
                raise
            if layout.size("pp", "tp", "sep") * layout.ep > 1 or setup.precision == "fp8":
                remedy = "With only --dp and --sharding, and not in fp8, transformers' own class may train it"
                raise PlaitError(f"{error}. {remedy}") from None
            refusal = error
    if layout.ep > 1:
        raise PlaitError(f"--ep is for Plait's own families; a {stored['model_type']} model takes --dp and --sharding")
    vocab_size = train_module_for(setup).check(setup, has_weights, notify)
    if refusal:
        notify(f"transformers' own class trains this model, on dp and sharding alone, since {refusal}")
    return setup, vocab_size


def _check_all_are_held(setup: Setup, resumed: Shapes, notify: Notify) -> None:
    """transformers' class holds a vision tower as a frozen weight, while the decoder copies it from the source."""
    regions = DecoderModule.trace(setup, resumed, notify).regions if resumed else {}
    if lost := [key for key, its in regions.items() if not its]:
        raise PlaitError(
            f"Plait's decoder would lose {len(lost)} tensors, such as {lost[0]}, that only the resumed state holds. "
            "To keep them, give the run's source or its last checkpoint as --model"
        )
