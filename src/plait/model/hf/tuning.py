"""LoRA and `--freeze` on a class of transformers. Adapters get the names that they have in peft's file."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import conversion_mapping
from transformers.pytorch_utils import Conv1D

from plait.checkpoint.format.regions import Form
from plait.config.adapter import Adapter, Matrix, Target
from plait.errors import PlaitError
from plait.model.hf import names
from plait.model.hf.causal_lm import trained_names
from plait.model.selection import Names, former_names, freezes
from plait.ops.dispatch import moved
from plait.ops.dropout import dropout, feature_keys, token_keys
from plait.state.module_tensors import norms_and_biases, saved_buffers, state_names


def offered_names(model: Any) -> Names:
    tensors = state_names(model)
    return Names(list(_matrices(model)), tensors.keys(), [*tensors, *names.saved_shapes(model)])


def class_forms(model: Any) -> dict[str, Form]:
    """Each of its names with the tensor that is saved for it, which differs for a tied weight's second name."""
    tensors = dict(model.named_parameters()) | saved_buffers(model)
    return {key: Form.plain(it, tuple(tensors[it].shape))._replace(key=key) for key, it in state_names(model).items()}


def frozen_names(model: Any, adapter: Adapter | None, freeze: Sequence[str]) -> set[str]:
    """Of a model with no adapter yet. A tied weight is frozen if `freeze` has either name, or the adapter neither."""
    firsts, trained = state_names(model), trained_names(model)
    if adapter:
        trained &= {first for name, first in firsts.items() if adapter.saves(name)}
    if freeze:
        is_frozen = freezes(freeze)
        trained -= {first for name, first in firsts.items() if is_frozen(name)}
        trained -= _frozen_as_stored(model, is_frozen, trained)
    return dict(model.named_parameters()).keys() - trained


class Tuned:
    """Changes the model in place. `trained` are the names of the parameters that then train."""

    def __init__(self, model: Any, adapter: Adapter | None, freeze: Sequence[str], seed: int) -> None:
        self._model, self._adapter, self._seed = model, adapter, seed
        self._origins: Sequence[tuple[int, int]] = ()
        self._token_keys: dict[int, Tensor] = {}  # By the width of the rows.
        self._feature_keys: dict[str, Tensor] = {}
        frozen = frozen_names(model, adapter, freeze)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name not in frozen)
        if adapter:
            self._untie(adapter)
            for target in adapter.targets:
                self._add(adapter, target)
        self.trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}

    def begin_pass(self, origins: Sequence[tuple[int, int]]) -> None:
        """The next forward pass has a row for each of these documents."""
        self._origins, self._token_keys = origins, {}

    def adapter_forms(self) -> dict[str, Form]:
        """The tensors of peft's file, but for its "base_model.model.", as regions of the model's tensors."""
        assert self._adapter is not None
        return {key: it for key, it in class_forms(self._model).items() if self._adapter.saves(key) or ".lora_" in key}

    def _untie(self, adapter: Adapter) -> None:
        firsts = state_names(self._model)
        tied = {name for pair in firsts.items() if pair[0] != pair[1] for name in pair}
        for name in sorted(tied & dict(self._model.named_parameters(remove_duplicate=False)).keys()):
            if adapter.saves(name):
                module, _, leaf = name.rpartition(".")
                shared = self._model.get_parameter(name).requires_grad_(False)
                setattr(self._model.get_submodule(module), leaf, nn.Parameter(torch.empty_like(shared)))

    def _add(self, adapter: Adapter, target: Target) -> None:
        matrix, weight = target.matrix, self._model.get_parameter(target.matrix.tensor)
        module = holder = self._model.get_submodule(matrix.module)
        for word in adapter.paths[matrix.name].removeprefix(matrix.module).split(".")[1:]:
            if not hasattr(holder, word):
                holder.add_module(word, nn.Module())
            holder = getattr(holder, word)
        for name, shape in zip(("lora_A", "lora_B"), target.shapes, strict=True):
            holder.add_module(name, nn.ParameterDict({"weight": nn.Parameter(weight.new_empty(shape))}))
        if matrix.is_parameter:
            leaf = matrix.name.rpartition(".")[2]
            module.register_forward_pre_hook(partial(_shadow, holder, matrix, leaf, adapter.scale(target)))
            module.register_forward_hook(partial(_unshadow, leaf), always_call=True)
        else:
            module.register_forward_hook(partial(self._add_output, matrix, adapter.scale(target), adapter.dropout))

    def _add_output(
        self, matrix: Matrix, scale: float, rate: float, module: Any, inputs: tuple[Tensor, ...], output: Tensor
    ) -> Tensor:
        down, up = module.lora_A.weight, module.lora_B.weight
        x = inputs[0].reshape(-1, matrix.inputs).to(down.dtype)
        if rate and module.training:
            x = self._dropout(x, matrix, rate)
        return output + F.linear(F.linear(x, down) * scale, up).view(output.shape)

    def _dropout(self, x: Tensor, matrix: Matrix, rate: float) -> Tensor:
        """With the decoder's masks, if the input has the batch's rows in turn. An expert's has not."""
        width, rest = divmod(len(x), len(self._origins))
        if rest or not width:
            return F.dropout(x, rate)
        if width not in self._token_keys:
            self._token_keys[width] = token_keys(self._seed, self._origins, [width] * len(self._origins), x.device)
        if matrix.name not in self._feature_keys:
            self._feature_keys[matrix.name] = feature_keys(self._seed, matrix.name, range(matrix.inputs), x.device)
        arguments = self._token_keys[width], self._feature_keys[matrix.name], rate
        return moved(x, lambda it: dropout(it, *arguments), lambda it: dropout(it, *arguments))


def _shadow(holder: Any, matrix: Matrix, leaf: str, scale: float, module: nn.Module, _inputs: object) -> None:
    """Only the module knows how it multiplies. So it is given the sum as a plain attribute, which hides its own."""
    experts, weight = max(1, matrix.experts), getattr(module, leaf)
    down = holder.lora_A.weight.view(experts, -1, matrix.inputs)
    up = holder.lora_B.weight.view(matrix.outputs, -1, experts).permute(2, 0, 1)
    factors = (down.mT, up.mT) if matrix.transposed else (up, down)
    vars(module)[leaf] = torch.baddbmm(weight.view(experts, *weight.shape[-2:]), *factors, alpha=scale).view_as(weight)


def _unshadow(leaf: str, module: nn.Module, _inputs: object, _output: object) -> None:
    vars(module).pop(leaf, None)


def _matrices(model: Any) -> Iterator[Matrix]:
    """Those that text reaches."""
    family = model.config.model_type
    convention = getattr(conversion_mapping, "_MODEL_TO_CONVERSION_PATTERN", {}).get(family, family)
    wanted = trained_names(model) - norms_and_biases(model)
    for prefix, module in model.named_modules():
        if module is model.get_output_embeddings() or isinstance(module, nn.Embedding | nn.modules.conv._ConvNd):
            continue
        # Some routers are linear layers that give more than their product.
        is_linear = isinstance(module, nn.Linear | Conv1D) and "Router" not in type(module).__name__
        transposed = isinstance(module, Conv1D) or bool(getattr(module, "is_transposed", False))
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if name in wanted and parameter.ndim in (2, 3):
                outputs, inputs = parameter.shape[:-3:-1] if transposed else parameter.shape[-2:]
                sizes = {"outputs": outputs, "inputs": inputs, "transposed": transposed}
                if is_linear and name == f"{prefix}.weight":
                    yield Matrix(name=prefix, **sizes)
                else:
                    experts, former = len(parameter) * (parameter.ndim == 3), former_names(name, convention)
                    yield Matrix(name=name, **sizes, experts=experts, is_parameter=True, former_names=former)


def _frozen_as_stored(model: Any, is_frozen: Callable[[str], bool], trained: Collection[str]) -> set[str]:
    """The trained parameters that are named by the tensors which a file has for them."""
    sources: dict[str, list[str]] = {}
    for key, regions in names.trace(model, names.saved_shapes(model), (), lambda _: None).regions.items():
        for name in {region.name for region in regions}.intersection(trained):
            sources.setdefault(name, []).append(key)
    named = {name: keys for name, keys in sources.items() if any(map(is_frozen, keys))}
    for name, keys in named.items():
        if not all(map(is_frozen, keys)):
            raise PlaitError(
                f"--freeze names {next(filter(is_frozen, keys))}, but not all of {name}, which holds it; "
                "name that whole tensor or none of it"
            )
    return set(named)
