"""Which matrices get an adapter and which tensors are frozen, from the user's patterns and a model's names."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from plait.config.adapter import Adapter, Matrix, Target
from plait.config.base import flag_of
from plait.config.tuning import TuningSettings
from plait.errors import PlaitError

ALL_LINEAR = "all-linear"
# As in peft, the queries and values are adapted by default, or else the matrix that holds them.
_DEFAULTS = (("q_proj", "v_proj"), ("qkv_proj",), ("query_key_value",), ("c_attn",), ("Wqkv",), ("query", "value"))
# What experts' matrices were called while each was a linear layer: in most families, and in Mixtral.
FORMER_NAMES = {
    "qwen2_moe": {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    "mixtral": {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
}
_IS_REGEX = re.compile(r"[\\^$(|+]|^\.\*")


class Names(NamedTuple):
    """What a model offers to the patterns."""

    matrices: Sequence[Matrix]  # They leave out the embedding and the head.
    tensors: Collection[str]  # As transformers' class has them, with a tied weight's second name.
    freezable: Collection[str]  # Those, and their names in files.


def former_names(parameter: str, convention: str | None) -> tuple[str, ...]:
    """For `Matrix.former_names`. peft knows only the conventions in FORMER_NAMES, and with those the router too."""
    module, _, leaf = parameter.rpartition(".")
    if convention not in FORMER_NAMES:
        return ()
    if parameter.endswith(".gate.weight"):
        return (module,)
    return tuple(f"{module}.{name}" for name in FORMER_NAMES[convention].get(leaf, ()))


def refuse_stray_flags(settings: TuningSettings) -> None:
    """For a run with no adapter."""
    for name in _given(settings):
        raise PlaitError(f"{flag_of(name)} is for LoRA, which --lora-r turns on; add that, as in --lora-r 8")


def choose_adapter(settings: TuningSettings, names: Names) -> Adapter:
    assert settings.lora_r is not None
    is_frozen = freezes(settings.freeze)
    saved = _modules_to_save(settings.lora_modules_to_save, names.tensors)
    adapter = Adapter(targets=(), use_rslora=settings.use_rslora, dropout=settings.lora_dropout, modules_to_save=saved)
    targets = [
        # A matrix that is named as the two which it fuses gets the ranks of both, as in peft.
        Target(matrix=matrix, rank=settings.lora_r * count, alpha=settings.lora_alpha * count)
        for matrix, count in _targeted(settings, names.matrices)
        if not adapter.saves(matrix.name) and not is_frozen(matrix.tensor)
    ]
    if not targets:
        raise PlaitError("--freeze and --lora-modules-to-save leave no matrix for the adapter; name fewer there")
    return adapter.model_copy(update={"targets": tuple(targets)})


def continued_adapter(adapter: Adapter, settings: TuningSettings, names: Names) -> Adapter:
    """One that exists already needs no flags. Any that are given must describe it, but may change its dropout."""

    def outline(it: Adapter) -> object:
        targets = {(target.matrix.name, target.rank, it.scale(target)) for target in it.targets}
        return targets, set(filter(it.saves, names.tensors))

    if settings.lora_r is None:
        if stray := next((name for name in _given(settings) if name != "lora_dropout"), None):
            raise PlaitError(f"the adapter that the run goes on from settles {flag_of(stray)}; leave that out")
    elif outline(choose_adapter(settings, names)) != outline(adapter):
        first, saved = adapter.targets[0], listed(adapter.modules_to_save) or "nothing"
        raise PlaitError(
            f"the --lora flags describe another adapter than the run goes on from, which has rank {first.rank} and "
            f"scale {adapter.scale(first):g}, adapts {listed(it.matrix.name for it in adapter.targets)}, and saves "
            f"{saved} whole. Leave the flags out to train that one, or start a new run from the base"
        )
    is_given = "lora_dropout" in settings.model_fields_set  # Even as 0.
    return adapter.model_copy(update={"dropout": settings.lora_dropout}) if is_given else adapter


def check_adapter(adapter: Adapter, frozen: Collection[str]) -> None:
    """`frozen` are the tensors that --freeze names."""
    adapted = {target.matrix.tensor for target in adapter.targets}
    if both := [name for name in frozen if name in adapted or adapter.saves(name)]:
        raise PlaitError(f"--freeze names {both[0]}, which the adapter trains; leave it out of one of the two")
    if adapter.dropout and (bare := [it.matrix.name for it in adapter.targets if it.matrix.is_parameter]):
        raise PlaitError(
            f"peft cannot open an adapter with dropout on {bare[0]}, which is no linear layer; "
            "drop --lora-dropout, or adapt only attention, as with --lora-target-modules o_proj"
        )


def freezes(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A regular expression may match anywhere in a tensor's name. Any other pattern matches whole parts of it."""
    searches = [_compiled(it if _IS_REGEX.search(it) else rf"(^|\.){_glob(it)}($|\.)").search for it in patterns]
    return lambda name: any(search(name) for search in searches)


def check_freeze(patterns: Iterable[str], tensors: Collection[str]) -> None:
    for pattern in patterns:
        if not any(map(freezes([pattern]), tensors)):
            raise PlaitError(f"--freeze {pattern} matches no tensor. The model has {listed(tensors)}")


def _given(settings: TuningSettings) -> list[str]:
    defaults = TuningSettings.parse({})
    return [name for name, default in defaults if name != "freeze" and getattr(settings, name) != default]


def _targeted(settings: TuningSettings, matrices: Sequence[Matrix]) -> list[tuple[Matrix, int]]:
    """Each with the number of linear layers that it was named as."""
    patterns = settings.lora_target_modules or ([] if settings.lora_target_parameters else _default(matrices))
    named: dict[Matrix, set[str]] = {}
    for flag, pattern in [
        *(("--lora-target-modules", pattern) for pattern in patterns),
        *(("--lora-target-parameters", pattern) for pattern in settings.lora_target_parameters),
    ]:
        # Where peft would find nothing, a module's name may still mean the experts.
        attempts = (_as_module, _as_parameter, _as_experts) if flag == "--lora-target-modules" else (_as_parameter,)
        finds = ([(it, name) for it in matrices for name in names(it) if _names(pattern, name)] for names in attempts)
        if not (found := next(filter(None, finds), None)):
            raise PlaitError(
                f"{flag} {pattern} matches nothing that can be adapted. The model has "
                f"{listed(it.name for it in matrices)}. The embedding and the head train with --lora-modules-to-save"
            )
        for matrix, name in found:
            named.setdefault(matrix, set()).add(name)
    for matrix, names in named.items():
        if matrix.name.endswith(".gate_up_proj") and matrix.name not in names and len(names) == 1:
            raise PlaitError(f"{names.pop()} is half of {matrix.name}, which has one adapter; name the other half too")
    return [(it, 1 if it.name in named[it] else min(2, len(named[it]))) for it in matrices if it in named]


def _as_module(matrix: Matrix) -> tuple[str, ...]:
    return matrix.former_names if matrix.is_parameter else (matrix.name,)


def _as_parameter(matrix: Matrix) -> tuple[str, ...]:
    return (matrix.name,) if matrix.is_parameter else ()


def _as_experts(matrix: Matrix) -> tuple[str, ...]:
    return former_names(matrix.name, "qwen2_moe") if matrix.experts else ()


def _default(matrices: Sequence[Matrix]) -> Sequence[str]:
    leaves = {matrix.name.rpartition(".")[2] for matrix in matrices}
    return next((names for names in _DEFAULTS if leaves.issuperset(names)), [ALL_LINEAR])


def _modules_to_save(patterns: Iterable[str], tensors: Collection[str]) -> tuple[str, ...]:
    modules = dict.fromkeys(name[: dot.start()] for name in tensors for dot in re.finditer(r"\.", name))
    for pattern in patterns:
        if pattern == ALL_LINEAR or not any(_names(pattern, module) for module in modules):
            raise PlaitError(f"--lora-modules-to-save {pattern} matches no module. The model has {listed(modules)}")
    return tuple(module for module in modules if any(_names(pattern, module) for pattern in patterns))


def _names(pattern: str, name: str) -> bool:
    """As in peft, a regular expression matches the whole name, and any other pattern its last parts."""
    expression = pattern if _IS_REGEX.search(pattern) else rf"(.*\.)?{_glob(pattern)}"
    return pattern == ALL_LINEAR or bool(_compiled(expression).fullmatch(name))


@cache
def _glob(pattern: str) -> str:
    return fnmatch.translate(pattern.strip("."))[:-2]  # Without its anchor at the end.


def _compiled(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise PlaitError(f"{expression} is no valid regular expression: {error}") from None


def listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in names))
