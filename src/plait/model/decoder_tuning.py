"""LoRA and `--freeze` on the decoder. Users and peft name tensors as transformers' class has them, not as parts do."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from plait.checkpoint.format.regions import Form, Region, Strided
from plait.config.adapter import Adapter, Matrix, Target
from plait.config.tuning import TuningSettings
from plait.errors import PlaitError
from plait.layout.specs import EXPERT
from plait.model.architecture import Architecture
from plait.model.families import build_architecture
from plait.model.parts import Layer
from plait.model.parts.part import full_name
from plait.model.parts.tuning import A, Adapted, B, Tuning, up_name
from plait.model.parts.vocabulary import EMBEDDING, HEAD
from plait.model.selection import Names, check_freeze, choose_adapter, former_names, freezes, refuse_stray_flags
from plait.model.wrappers import WRAPPERS, head_beside, prefix_in_class

# The families whose experts and routers peft also knows as linear layers, each with the convention of their names.
_CONVENTIONS = dict.fromkeys(("qwen3_moe", "qwen3_next", "glm4_moe", "deepseek_v3"), "qwen2_moe")
_CONVENTIONS["mixtral"] = "mixtral"
_ROUTERS = ("mlp.gate.weight", "mlp.router.weight")  # These are no linear layers.
_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Placed(NamedTuple):
    """A tensor under some name, and what it consists of: tensors of that layer, by their parts' names."""

    layer: int | None
    form: Form

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(region.name for region in self.form.regions))

    def as_form(self, key: str) -> Form:
        regions = tuple(it._replace(name=full_name(it.name, self.layer)) for it in self.form.regions)
        return Form(key, self.form.shape, regions)


class ClassView:
    """An untuned model under the names of transformers' class. `config` is the resolved one."""

    def __init__(self, model: Architecture, config: Mapping[str, Any]) -> None:
        self._model, self._convention = model, _CONVENTIONS.get(config["model_type"])
        self._prefix, self._saved_prefix = prefix_in_class(config["source_type"]), WRAPPERS.get(config["source_type"])
        self._forms = {kind: model.forms(kind) for kind in model.kinds}
        self.tensors = dict(self._named(self._prefix, {kind: _in_class(it) for kind, it in self._forms.items()}))

    @cached_property
    def all_names(self) -> dict[str, Placed]:
        """Also those that a file may have. An expert's own names count, but no name for a part of another tensor."""
        forms = {}
        for kind, its in self._forms.items():
            fused = {it.name for form in _in_class(its) for it in form.regions if not _NUMBER.search(it.name)}
            forms[kind] = [*_in_class(its), *(form for form in its if form.key not in fused)]
        prefixes = {"model.", self._prefix, self._saved_prefix or "model."}
        return {name: it for prefix in sorted(prefixes) for name, it in self._named(prefix, forms)}

    def names(self) -> Names:
        return Names(self.matrices(), self.tensors.keys(), self.all_names.keys())

    def matrices(self) -> list[Matrix]:
        tables, matrices = {HEAD, *(table.name for table in self._model.embedding.tables)}, []
        for name, (_, form) in self.tensors.items():
            first = form.regions[0]
            if _NUMBER.search(first.name) and first.name.endswith(".weight"):
                experts, transposed = form.shape[0], not first.is_contiguous
            elif len(form.shape) == 2 and name.endswith(".weight") and first.name not in tables:
                experts, transposed = 0, False
            else:
                continue
            outputs, inputs = form.shape[:-3:-1] if transposed else form.shape[-2:]
            sizes: dict[str, Any] = {"outputs": outputs, "inputs": inputs, "experts": experts, "transposed": transposed}
            if experts or form.key in _ROUTERS:
                former = former_names(name, self._convention)
                matrices.append(Matrix(name=name, **sizes, is_parameter=True, former_names=former))
            else:
                matrices.append(Matrix(name=name.removesuffix(".weight"), **sizes))
        return matrices

    def tuned(self, adapter: Adapter | None, freeze: Sequence[str]) -> Architecture:
        model, frozen, adapted = self._model, self._frozen(adapter, freeze), dict[int | None, list[Adapted]]()
        for target in adapter.targets if adapter else ():
            assert adapter is not None
            placed = self.tensors[target.matrix.tensor]
            found = Adapted(_adapter_name(placed), _of_any_expert(placed.tensors), target.rank, adapter.scale(target))
            adapted.setdefault(placed.layer, []).append(found)

        def tuning(layer: int | None) -> Tuning:
            its = tuple(adapted.get(layer, ()))
            return Tuning(frozen.get(layer, ()), its, adapter.dropout if adapter and its else 0)

        layers = tuple(replace(layer, tuning=tuning(number)) for number, layer in enumerate(model.layers))
        tied = model.head.tied and not self._unties(adapter)
        head = replace(model.head, tied=tied, frozen=(EMBEDDING if tied else HEAD) in frozen.get(None, ()))
        return replace(model, layers=layers, head=head, tuning=tuning(None))

    def adapter_forms(self, adapter: Adapter) -> dict[str, Form]:
        """The tensors of peft's file, but for its "base_model.model.", as regions of the tuned model's tensors."""
        forms = [form for it in adapter.targets for form in self._target_forms(it, adapter.paths[it.matrix.name])]
        forms += [placed.as_form(name) for name, placed in self.tensors.items() if adapter.saves(name)]
        return {form.key: form for form in forms}

    def class_forms(self) -> dict[str, Form]:
        """The class's tensors as regions of the untuned model's."""
        tied = {HEAD: Placed(None, Form.plain(EMBEDDING, (self._model.head.vocabulary, self._model.head.hidden)))}
        held = tied if self._model.head.tied else {}
        return {name: held.get(it.form.key, it).as_form(name) for name, it in self.tensors.items()}

    def _named(self, prefix: str, forms: Mapping[Layer, Sequence[Form]]) -> Iterator[tuple[str, Placed]]:
        """The head has its own name even if it is tied."""
        model = self._model
        for part in (model.embedding, model.final_norm, replace(model.head, tied=False)):
            for tensor in (tensor for parameter in part.parameters(1) for tensor in parameter.tensors):
                name = head_beside(prefix) if tensor.name == HEAD else prefix + tensor.name.removeprefix("model.")
                yield name, Placed(None, Form.plain(tensor.name, tensor.shape))
        for number, layer in enumerate(model.layers):
            yield from ((f"{prefix}layers.{number}.{form.key}", Placed(number, form)) for form in forms[layer])

    def _unties(self, adapter: Adapter | None) -> bool:
        ends = (name for name, it in self.tensors.items() if it.layer is None and it.form.key in (EMBEDDING, HEAD))
        return adapter is not None and any(map(adapter.saves, ends))

    def _frozen(self, adapter: Adapter | None, freeze: Sequence[str]) -> dict[int | None, tuple[str, ...]]:
        """By layer. One name stands for that tensor of all experts."""
        is_frozen, frozen = freezes(freeze), dict[int | None, set[str]]()
        named = [it for name, it in self.all_names.items() if is_frozen(name)] if freeze else []
        for it in named + [it for name, it in self.tensors.items() if adapter and not adapter.saves(name)]:
            frozen.setdefault(it.layer, set()).update(it.tensors)
        if self._model.head.tied and not self._unties(adapter) and HEAD in frozen.get(None, ()):
            frozen[None].add(EMBEDDING)
        for name, it in self.tensors.items() if freeze else ():
            if len({tensor in frozen.get(it.layer, ()) for tensor in it.tensors}) > 1:
                example = next(tensor for tensor in it.tensors if tensor in frozen[it.layer])
                raise PlaitError(
                    f"--freeze names {full_name(example, it.layer)}, but not all of {name}, which holds it. "
                    "A layer's experts train together, so name that whole tensor or none of it"
                )
        return {layer: _of_any_expert(tuple(sorted(names))) for layer, names in frozen.items()}

    def _target_forms(self, target: Target, path: str) -> Iterator[Form]:
        """B's rows lie as the weight's do. With experts, its columns are those of one rank for all, then the next."""
        placed, rank, experts = self.tensors[target.matrix.tensor], target.rank, max(1, target.matrix.experts)
        (outputs, inputs), down = (target.matrix.outputs, target.matrix.inputs), _adapter_name(placed) + A
        size, whole = rank * inputs, Strided(0, (1,))
        downs = (Region(down.replace(EXPERT, str(n)), (size,), Strided(n * size, (1,)), whole) for n in range(experts))
        yield Placed(placed.layer, Form("", target.shapes[0], tuple(downs))).as_form(path + A)
        ups, width = [], rank * experts
        for region in placed.form.regions:
            expert, offset = divmod(region.stored.offset, outputs * inputs)
            if region.is_contiguous:
                (groups, rows), first, steps = (1, region.numel // inputs), offset // inputs, (0, 1)
            else:  # Blocks of rows take turns, and the matrix may be transposed.
                (groups, rows, _), (group_stride, row_stride, _) = region.shape, region.stored.strides
                first, steps = offset // row_stride, (group_stride // row_stride, 1)
            stored = Strided(first * width + expert, (steps[0] * width, steps[1] * width, experts))
            up = Region(up_name(region.name), (groups, rows, rank), stored, Strided(0, (rows * rank, rank, 1)))
            ups.append(
                up if groups * experts > 1 else Region(up.name, (up.numel,), Strided(stored.offset, (1,)), whole)
            )
        yield Placed(placed.layer, Form("", target.shapes[1], tuple(ups))).as_form(path + B)


def tuned_architecture(config: Mapping[str, Any], settings: TuningSettings) -> Architecture:
    """Of a new run, from its resolved config alone."""
    model = build_architecture(config)
    if not settings.lora_r:
        refuse_stray_flags(settings)
        if not settings.freeze:
            return model
    view = ClassView(model, config)
    check_freeze(settings.freeze, view.all_names)
    return view.tuned(choose_adapter(settings, view.names()) if settings.lora_r else None, settings.freeze)


def _in_class(forms: Sequence[Form]) -> list[Form]:
    """Of a layer's forms, those of transformers' class: it has every fused one, and none that is merely renamed."""
    chosen, taken = [], set[str]()
    for form in sorted(forms, key=lambda form: form.key == form.regions[0].name):
        names = [region.name for region in form.regions]
        is_stack = _NUMBER.search(names[0]) and not _NUMBER.search(form.key)
        if (names[1:] or is_stack or form.key == names[0]) and taken.isdisjoint(names):
            taken.update(names)
            chosen.append(form)
    return chosen


def _adapter_name(placed: Placed) -> str:
    if _NUMBER.search(placed.form.regions[0].name):
        return placed.form.key.replace("experts.", f"experts.{EXPERT}.")
    return placed.form.key.removesuffix(".weight")


@cache
def _of_any_expert(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_NUMBER.sub(EXPERT, name) for name in names))
