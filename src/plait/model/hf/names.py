"""Which stored tensor each element of a transformers model comes from.

transformers renames, fuses and splits tensors as it loads them, and its way back is not always the way that it came. So
its loading steps are run here on tensors whose elements are their own numbers, which shows where each one goes.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from plait.checkpoint.format.regions import Region, find_regions
from plait.checkpoint.format.source_map import Shapes, SourceMap, Traced
from plait.checkpoint.hf.pretrained import stored_tensors
from plait.checkpoint.hf.source_tensors import map_names
from plait.checkpoint.loading.read import read_range
from plait.errors import Notify, first_line
from plait.state.module_tensors import plain_parameters, saved_buffers, state_names

# An element's number is the bit pattern of an fp32 value, which copying keeps. These are the normal positive values.
_NUMBERS = range(0x00800000, 0x7F800000)
_JOINS = (MergeModulelist, Concatenate)


def trace(model: Any, stored: Shapes, frozen: Collection[str], notify: Notify) -> Traced:
    """`model` may be on the meta device. What cannot be followed is left out, and so keeps the model's names."""
    buffers, names = saved_buffers(model), state_names(model)
    shapes = {name: tuple(it.shape) for name, it in (plain_parameters(model) | buffers).items()}
    regions: dict[str, tuple[Region, ...]] = dict.fromkeys(stored, ())
    patterns: dict[object, list[list[Region]]] = {}  # Layers are alike, so most conversions need no numbers.
    for target, (converter, keys) in _conversions(model, stored, names).items():
        try:
            if converter is None:
                found = [[_renamed(target, stored[key], shapes[names[target]])] for key in keys]
            else:
                found = _Conversion(model, target, converter, keys, stored).regions(names, shapes, patterns)
            for key, its in zip(keys, found, strict=True):
                regions[key] = tuple(it._replace(name=names[it.name]) for it in its)
        except Exception as error:  # Each conversion raises whatever it likes.
            regions = {key: it for key, it in regions.items() if key not in keys}
            if converter:  # A tensor that merely has the wrong shape is refused when it is loaded.
                notify(f"warning: {next(iter(keys))} and its like are saved as {target} ({first_line(error)})")
    return Traced(stored, regions, shapes, frozen, buffers.keys())


def saved_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Of the tensors that `save_pretrained` would write."""
    tensors = plain_parameters(model) | saved_buffers(model)
    saved = revert_weight_conversion(model, {name: it.detach().to("meta") for name, it in tensors.items()})
    return {key: tuple(tensor.shape) for key, tensor in saved.items()}


def stored_buffers(model: Any, folder: Path) -> dict[str, Tensor]:
    """As the files have them. `from_pretrained` runs a class's initialiser over them, and some write even so."""
    (reader, stored), buffers = stored_tensors(folder), saved_buffers(model)
    conversions = _conversions(model, {key: it.shape for key, it in stored.items()}, state_names(model))
    found = {name: stored[key] for name, (converter, keys) in conversions.items() if not converter for key in keys}
    return {name: read_range(reader, it, 0, it.numel).view(it.shape) for name, it in found.items() if name in buffers}


def map_saved_names(model: Any) -> SourceMap:
    """Names as `save_pretrained` gives them, for a model that its user built and may have changed in any way."""
    try:
        return map_names(trace(model, saved_shapes(model), (), lambda _: None))
    except Exception:  # transformers could not save it either. Its own names will do for `from_pretrained`.
        return SourceMap()


def _conversions(model: Any, stored: Shapes, names: Mapping[str, str]) -> dict[str, tuple[Any, dict[str, str]]]:
    """By the first tensor that each makes: its converter, if any, and its stored tensors with the pattern of each."""
    steps, prefix = get_model_conversion_mapping(model), model.base_model_prefix
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions: dict[str, tuple[Any, dict[str, str]]] = {}
    for key in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, prefix, names)
        if target not in names and key in names:
            target, pattern = key, None
        if target in names:
            conversions.setdefault(target, (pattern and by_pattern[pattern], {}))[1][key] = pattern or key
    return conversions


def _renamed(target: str, stored: tuple[int, ...], shape: tuple[int, ...]) -> Region:
    if stored != shape:
        raise ValueError("the shapes differ")
    return Region.whole(target, math.prod(shape))


class _Conversion:
    """Some stored tensors, and the model's tensors that one converter makes of them."""

    def __init__(self, model: Any, target: str, converter: Any, keys: Mapping[str, str], stored: Shapes) -> None:
        self._model, self._target, self._converter, self._keys = model, target, converter, keys
        self._shapes = [stored[key] for key in keys]

    def regions(
        self, names: Mapping[str, str], shapes: Shapes, patterns: dict[object, list[list[Region]]]
    ) -> list[list[Region]]:
        """For each stored tensor."""
        made = self._run([torch.empty(shape, dtype=torch.float32, device="meta") for shape in self._shapes])
        if any(name in names and tensor.shape != shapes[names[name]] for name, tensor in made.items()):
            raise ValueError("its shape does not fit the config")
        kind = id(self._converter), *self._keys.values(), *self._shapes, *(it.shape for it in made.values())
        if kind not in patterns:
            patterns[kind] = list(self._follow_rows(made) or self._follow_numbers(self._shapes))
        outputs = list(made)
        named = ([it._replace(name=outputs[int(it.name)]) for it in regions] for regions in patterns[kind])
        return [[region for region in regions if region.name in names] for regions in named]

    def _run(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(self._converter)
        for (key, pattern), tensor in zip(self._keys.items(), tensors, strict=True):
            converter.add_tensor(self._target, key, pattern, tensor)
        made = converter.convert(self._target, model=self._model, config=self._model.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in made.items()}

    def _follow_rows(self, made: Mapping[str, Tensor]) -> list[list[Region]] | None:
        """Experts are stacked and joined with their rows whole. A number for each row saves gigabytes."""
        widths = {shape[-1:] for shape in (*self._shapes, *(tuple(it.shape) for it in made.values()))}
        last = min(map(len, self._shapes)) - 1
        joins = all(type(step) in _JOINS and 0 <= step.dim <= last for step in self._converter.operations)
        if len(widths) > 1 or last < 1 or not joins:
            return None
        (width,) = widths.pop()
        rows = self._follow_numbers([(*shape[:-1], 1) for shape in self._shapes])
        return [[region.of_rows(width) for region in regions] for regions in rows]

    def _follow_numbers(self, shapes: list[tuple[int, ...]]) -> Iterator[list[Region]]:
        """The regions are named by the places of their tensors among those that are made."""
        destinations, ends = self._destinations(shapes)
        for places in np.split(destinations, list(accumulate(map(math.prod, shapes)))[:-1]):
            regions = []
            for number, (start, stop) in enumerate(pairwise([0, *ends])):
                if len(stored := np.flatnonzero((start <= places) & (places < stop))):
                    regions += find_regions(str(number), stored, places[stored] - start)
            yield regions

    def _destinations(self, shapes: list[tuple[int, ...]]) -> tuple[np.ndarray, list[int]]:
        """For each stored element, its place in all that is made, or -1; and where each made tensor ends."""
        sizes = [math.prod(shape) for shape in shapes]
        total = sum(sizes)
        if total <= len(_NUMBERS):
            numbers = torch.arange(_NUMBERS.start, _NUMBERS.start + total, dtype=torch.int32)
        else:
            numbers = torch.arange(1 << 52, (1 << 52) + total)
        kind, first = numbers.dtype, int(numbers[0])
        as_floats = numbers.view(torch.float32 if kind == torch.int32 else torch.float64)
        made = self._run([part.view(shape) for part, shape in zip(as_floats.split(sizes), shapes, strict=True)])
        destinations, ends = torch.full((total,), -1, dtype=kind), list(accumulate(it.numel() for it in made.values()))
        for tensor, end in zip(made.values(), ends, strict=True):
            origins = tensor.flatten().view(kind) - first
            if tensor.dtype != as_floats.dtype or not 0 <= origins.min() <= origins.max() < total:
                raise ValueError("transformers changes its values as it loads them")
            destinations.numpy()[origins.numpy()] = torch.arange(end - len(origins), end, dtype=kind).numpy()
        if np.count_nonzero(destinations.numpy() >= 0) != ends[-1]:
            raise ValueError("transformers repeats its values as it loads them")
        return destinations.numpy(), ends
