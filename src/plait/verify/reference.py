"""The same steps with transformers and torch.optim.AdamW, in one process."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plait.config.train import TrainConfig
from plait.data.documents import IGNORED
from plait.data.samples import Sample
from plait.errors import PlaitError
from plait.model.hf.causal_lm import auto_class

_MOST_PARAMETERS = 100_000_000
_DOCUMENTS_AT_ONCE = 8


class Trained(NamedTuple):
    losses: list[float]
    norms: list[float]
    gradients: dict[str, Tensor]  # Of the last step, after clipping.
    weights: dict[str, Tensor]


def make_model(config: dict[str, Any], folder: Path, seed: int) -> Any:
    """Save and return a random model. Its norms and biases are random too: ones and zeros would hide a wrong slice."""
    transformers.utils.logging.disable_progress_bar()
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        if (count := _build(folder).num_parameters()) > _MOST_PARAMETERS:
            raise PlaitError(f"plait verify cannot shrink this {config['model_type']} model below {count:,} parameters")
    torch.manual_seed(seed % 2**64)
    model = _build(folder)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0.03)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    # Plait is to read the user's own spelling of the config, and not what transformers made of it.
    (folder / "config.json").write_text(json.dumps(config))
    return model


def train(model: Any, steps: Sequence[Sequence[Sample]], config: TrainConfig) -> Trained:
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    betas = config.adam_beta1, config.adam_beta2
    groups = [{"params": [p], "weight_decay": config.weight_decay * _decays(name, p)} for name, p in named.items()]
    optimizer = torch.optim.AdamW(groups, config.learning_rate, betas, config.adam_epsilon)
    losses, norms = [], []
    for samples in steps:
        optimizer.zero_grad()
        losses.append(_backward(model, list(_documents(samples))))
        norms.append(torch.nn.utils.clip_grad_norm_(named.values(), config.max_grad_norm or torch.inf).item())
        optimizer.step()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named.items()}
    return Trained(losses, norms, gradients, {name: p.detach() for name, p in named.items()})


def _decays(name: str, parameter: Tensor) -> bool:
    """Told by names alone, as transformers' Trainer tells it. Plait's training goes by the modules' classes."""
    *_, module, attribute = f".{name}".split(".")
    return parameter.ndim > 1 and "bias" not in attribute and not module.lower().endswith("norm")


def _build(folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        return auto_class(config).from_config(
            config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        )
    except Exception as error:  # Each architecture raises whatever it likes.
        raise PlaitError(f"plait verify cannot shrink this model: transformers says {error!r}") from None


def _documents(samples: Sequence[Sample]) -> Iterator[tuple[Tensor, Tensor]]:
    for sample in samples:
        ids, labels = (torch.tensor(row).long().split(sample.lengths) for row in (sample.input_ids, sample.labels))
        yield from zip(ids, labels, strict=True)


def _backward(model: Any, documents: list[tuple[Tensor, Tensor]]) -> float:
    """Of the mean loss over all targets. Each document has a row of its own, padded on the right, where none looks."""
    targets, total = max(1, sum(int((labels[1:] != IGNORED).sum()) for _, labels in documents)), 0.0
    for start in range(0, len(documents), _DOCUMENTS_AT_ONCE):
        ids, labels = map(list, zip(*documents[start : start + _DOCUMENTS_AT_ONCE], strict=True))
        logits = model(input_ids=pad_sequence(ids, batch_first=True), use_cache=False).logits
        wanted = pad_sequence(labels, batch_first=True, padding_value=IGNORED)[:, 1:]
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), wanted.flatten(), reduction="sum") / targets
        loss.backward()
        total += loss.item()
    return total
