"""The same steps with transformers and torch.optim.AdamW, in one process."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plait.checkpoint.format.source_map import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from plait.checkpoint.hf.adapter import PREFIX, adapter_config
from plait.config.train import TrainConfig
from plait.data.documents import IGNORED
from plait.data.samples import Sample
from plait.errors import PlaitError
from plait.model.hf.causal_lm import auto_class
from plait.model.hf.tuning import Tuned, offered_names
from plait.model.setup import Setup
from plait.verify.ties import NearTies, Places, WatchedRouting

_MOST_PARAMETERS = 100_000_000
_DOCUMENTS_AT_ONCE = 8
Document = tuple[Tensor, Tensor]  # Its tokens and their labels.


class Trained(NamedTuple):
    """Tensors have the names and shapes that transformers stores them with."""

    losses: list[float]
    norms: list[float]
    gradients: dict[str, Tensor]  # Of the last step, after clipping.
    weights: dict[str, Tensor]


def make_model(config: dict[str, Any], folder: Path, seed: int) -> Any:
    """Save and return a random model."""
    transformers.utils.logging.disable_progress_bar()
    transformers.utils.logging.set_verbosity_error()  # Its remarks would be about the shrunken model.
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        if (count := _build(folder).num_parameters()) > _MOST_PARAMETERS:
            raise PlaitError(f"plait verify cannot shrink this {config['model_type']} model below {count:,} parameters")
    torch.manual_seed(seed % 2**64)
    model = _build(folder)
    _randomise(model)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    # Plait is to read the user's own spelling of the config, and not what transformers made of it.
    (folder / "config.json").write_text(json.dumps(config))
    return model


@torch.no_grad()
def tune(model: Any, setup: Setup, folder: Path) -> None:
    """Freeze and adapt the model as `setup` says, and save the adapter. Its B is random, so that A has a gradient."""
    names, adapter = offered_names(model), setup.adapter
    before = dict(model.named_parameters(remove_duplicate=False))
    tuned = Tuned(model, adapter, setup.config.freeze, setup.config.seed)
    if adapter is None:
        return
    for name, parameter in model.named_parameters():  # A saved copy of a tied weight starts empty too.
        parameter.copy_(before[name] if name in before else torch.randn_like(parameter) * 0.03)
    folder.mkdir()
    config = adapter_config(adapter, names.matrices, names.tensors, str(setup.model_folder), None)
    (folder / ADAPTER_CONFIG).write_bytes(config)
    state = model.state_dict()
    safetensors.torch.save_file({PREFIX + key: state[key] for key in tuned.adapter_forms()}, folder / ADAPTER_WEIGHTS)


def train(model: Any, steps: Sequence[Sequence[Sample]], config: TrainConfig, threshold: int, *, wary: bool) -> Trained:
    """Trains a copy of the model. If `wary`, a step in which a router nearly ties raises `NearTies`."""
    model = deepcopy(model)
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    betas = config.adam_beta1, config.adam_beta2
    groups = [{"params": [p], "weight_decay": config.weight_decay * _decays(name, p)} for name, p in named.items()]
    optimizer = torch.optim.AdamW(groups, config.learning_rate, betas, config.adam_epsilon)
    losses, norms = [], []
    for samples in steps:
        optimizer.zero_grad()
        losses.append(_backward(model, list(_documents(samples)), threshold, wary))
        norms.append(torch.nn.utils.clip_grad_norm_(named.values(), config.max_grad_norm or torch.inf).item())
        optimizer.step()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named.items()}
    weights = {name: p.detach() for name, p in named.items()}
    return Trained(losses, norms, _as_stored(model, gradients), _as_stored(model, weights))


def read_tensors(folder: Path, stem: str) -> dict[str, Tensor]:
    files = folder.glob(f"{stem}*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load(file.read_bytes()).items()}


@torch.no_grad()
def _randomise(model: Any) -> None:
    """Norms, biases and learned buffers too, since ones and zeros would hide a wrong slice."""
    is_gemma4 = model.config.model_type.startswith("gemma4")
    for name, parameter in model.named_parameters():
        if name.endswith("linear_attn.A_log"):  # As it starts, the layer forgets at once, which would hide a leak.
            parameter.fill_(-3)
        elif name.endswith("linear_attn.norm.weight") or (is_gemma4 and re.search(r"\.(q_norm|post_)", name)):
            parameter *= 0.1  # With gains of 1, these models magnify one rounding error to about the tolerances.
        parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0.03)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += torch.randn_like(buffer) * 0.02


def _as_stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if any(".lora_" in name for name in tensors):
        return {PREFIX + name: tensor for name, tensor in tensors.items()}
    with TemporaryDirectory(prefix="plait-verify-") as folder:
        model.save_pretrained(folder, state_dict=tensors)
        return read_tensors(Path(folder), "model")


def _decays(name: str, parameter: Tensor) -> bool:
    """Told by names alone, as transformers' Trainer tells it. Plait's training goes by the modules' classes."""
    *_, module, attribute = f".{name}".split(".")
    return parameter.ndim > 1 and "bias" not in attribute and not module.lower().endswith("norm")


def _build(folder: Path) -> Any:
    try:
        with _without_gpu_packages():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
            return auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False, **plain)
    except Exception as error:  # Each architecture raises whatever it likes.
        raise PlaitError(f"plait verify cannot shrink this model: transformers says {error!r}") from None


@contextmanager
def _without_gpu_packages() -> Iterator[None]:
    """If transformers 5.17 can import these along with a model's code, it calls their kernels even on the CPU."""
    hidden = [name for name in ("fla", "causal_conv1d", "mamba_ssm") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def _documents(samples: Sequence[Sample]) -> Iterator[Document]:
    for sample in samples:
        ids, labels = (torch.tensor(row).long().split(sample.lengths) for row in (sample.input_ids, sample.labels))
        yield from zip(ids, labels, strict=True)


def _batches(documents: list[Document], threshold: int) -> Iterator[list[Document]]:
    """A batch's longest document picks longrope's factors for all, so none has lengths on both sides of `threshold`."""
    for _, group in groupby(sorted(documents, key=lambda it: len(it[0])), lambda it: len(it[0]) > threshold):
        alike = list(group)
        yield from (alike[start : start + _DOCUMENTS_AT_ONCE] for start in range(0, len(alike), _DOCUMENTS_AT_ONCE))


def _backward(model: Any, documents: list[Document], threshold: int, wary: bool) -> float:
    """Of the mean loss over all targets. Each document has a row of its own, padded on the right, where none looks."""
    targets, total = max(1, sum(int((labels[1:] != IGNORED).sum()) for _, labels in documents)), 0.0
    ties: Places = {}
    for batch in _batches(documents, threshold):
        ids, labels = map(list, zip(*batch, strict=True))
        with WatchedRouting(ids) as routing:
            logits = model(input_ids=pad_sequence(ids, batch_first=True), use_cache=False).logits
        if wary and (ties := ties | routing.near_ties()):
            continue  # The step is lost, but the other documents' ties are worth finding in the same attempt.
        wanted = pad_sequence(labels, batch_first=True, padding_value=IGNORED)[:, 1:]
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), wanted.flatten(), reduction="sum") / targets
        loss.backward()
        total += loss.item()
    if ties:
        raise NearTies(ties)
    return total
