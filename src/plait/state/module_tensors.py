"""The tensors of an `nn.Module`, under the names that they have when nothing wraps it."""

import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from plait.errors import PlaitError

# What torch.compile and torch's activation-checkpoint wrapper add to a name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
_OTHER_ENGINES = ("DataParallel", "DistributedDataParallel", "FullyShardedDataParallel")


def plain_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """A tied parameter stands once, under its first name."""
    return {_plain(name): parameter for name, parameter in module.named_parameters()}


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: getattr(owner, key)
        for name, owner, key in buffer_places(module)
        if key not in getattr(owner, "_non_persistent_buffers_set", ())
    }


def state_names(module: nn.Module) -> dict[str, str]:
    """For each name in the module's state dict, the one under which that tensor is saved. They differ if it is tied."""
    saved = {**plain_parameters(module), **saved_buffers(module)}
    firsts = {id(tensor): name for name, tensor in saved.items()}
    state = {_plain(name): it for name, it in module.state_dict(keep_vars=True).items() if id(it) in firsts}
    return {name: name if name in saved else firsts[id(tensor)] for name, tensor in state.items()}


def norms_and_biases(module: nn.Module) -> set[str]:
    """The parameters that get no weight decay. One with a row for each head or expert has more than one dimension."""
    norms = (inner for inner in module.modules() if re.search("Norm(?![a-z])|L2Clip", type(inner).__name__))
    in_norms = {id(parameter) for norm in norms for parameter in norm.parameters(recurse=False)}
    return {
        name
        for name, parameter in plain_parameters(module).items()
        if parameter.ndim <= 1 or id(parameter) in in_norms or "bias" in name.rpartition(".")[2]
    }


def buffer_places(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each buffer's name, its module and its attribute there. A forward pass may put a new tensor in that place."""
    for prefix, owner in module.named_modules():
        for key, _ in owner.named_buffers(recurse=False, remove_duplicate=False):
            yield _plain(f"{prefix}.{key}"), owner, key


def fill_empty_buffers(module: nn.Module, values: Mapping[str, Tensor]) -> None:
    """A buffer may be registered as None, and get its tensor from the first forward pass."""
    for prefix, owner in module.named_modules():
        for key in [key for key, buffer in owner._buffers.items() if buffer is None]:
            if (value := values.get(_plain(f"{prefix}.{key}"))) is not None:
                setattr(owner, key, value.clone())


def check_bindable(module: nn.Module) -> None:
    """Refuse a module whose parameters cannot become views of one flat buffer."""
    for inner in module.modules():
        if type(inner).__name__ in _OTHER_ENGINES:
            raise PlaitError(f"the engine takes the place of {type(inner).__name__}; give it the module without that")
    first_at: dict[int, str] = {}
    for name, parameter in plain_parameters(module).items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise PlaitError(f"{name} has no values yet; initialise the model before you make the engine")
        if type(parameter.data) is not Tensor or parameter.is_sparse or not parameter.is_floating_point():
            raise PlaitError(f"{name} is quantized, sharded, sparse or complex; give a model of plain floating tensors")
        if parameter.numel() and (other := first_at.setdefault(parameter.data_ptr(), name)) != name:
            raise PlaitError(
                f"{name} and {other} are two parameters in one memory; tie them with `a.weight = b.weight`"
            )


def _plain(name: str) -> str:
    return ".".join(word for word in name.split(".") if word and word not in _WRAPPERS)
