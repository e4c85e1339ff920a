"""Making the source map: sorting a source's tensors into those that train and those that are kept as they came."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from plait.checkpoint.format.blocks import FileReader, record_of_pieces
from plait.checkpoint.format.manifest import DTYPES, MARK, StoredTensor
from plait.checkpoint.format.regions import Region, find_regions
from plait.checkpoint.format.source_map import Shapes, SourceMap, SourceTensor, Traced, encode_constants, unrounded_name
from plait.checkpoint.format.tensor_file import Entry, file_name, into_files, make_header
from plait.checkpoint.loading.read import read_range
from plait.errors import Damage


def map_names(traced: Traced) -> SourceMap:
    """The map of a model trained from scratch. It lists only the tensors that are stored under other names."""
    tensors = {
        key: SourceTensor(shape=traced.stored[key], regions=regions)
        for key, regions in traced.regions.items()
        if regions
    }
    tensors = {key: it for key, it in tensors.items() if not it.is_as_in_model(key, traced.shapes)}
    constants = _add_unused_elements(tensors, lambda key: torch.zeros(math.prod(tensors[key].shape)))
    return SourceMap(tensors=tensors, shapes=traced.shapes_named(tensors), constants=encode_constants(constants))


def map_weights(traced: Traced, reader: FileReader, stored: Mapping[str, StoredTensor]) -> SourceMap:
    """The map of a model with stored weights. This reads all the untrained tensors, for their checksums."""

    def read(key: str) -> Tensor:
        return read_range(reader, stored[key], 0, stored[key].numel)

    tensors: dict[str, SourceTensor] = {}
    firsts: dict[tuple[Region, ...], str] = {}
    # A tied weight is stored under several names. The model's own comes first, and gets the masters and moments.
    for key in sorted(traced.regions, key=lambda key: (key not in traced.shapes, key)):
        regions, shape, dtype = traced.regions[key], stored[key].shape, stored[key].dtype
        first = firsts.setdefault(regions, key) if regions else key
        same_as = first if first != key and stored[first].shape == shape else None
        tensors[key] = SourceTensor(shape=shape, dtype=dtype, regions=regions, same_as=same_as)
    kept = {key for key, it in tensors.items() if all(region.name in traced.frozen for region in it.regions)}
    changing = {key: it for key, it in tensors.items() if key not in kept}
    constants = _add_unused_elements(changing, read)
    for key, tensor in changing.items():
        if tensor.regions[0].name in traced.buffers and _could_be_rounded(values := read(key)):
            constants[unrounded_name(key)] = values
    tensors, shapes = tensors | changing, traced.shapes_named(tensors)
    files = into_files(Entry(key, stored[key].dtype, stored[key].shape) for key in sorted(kept))
    untrained: dict[str, StoredTensor] = {}
    for number, entries in enumerate(files, start=1):
        untrained |= make_header(file_name("model-untrained", number, len(files)), entries, MARK)[1]
    names = dict.fromkeys(tensor.file for tensor in untrained.values())
    return SourceMap(
        tensors=tensors,
        shapes=shapes,
        constants=encode_constants(constants),
        absent=tuple(sorted({*traced.frozen, *traced.buffers} - shapes.keys())),
        untrained=untrained,
        shared={name: record_of_pieces(untrained_file(name, untrained, reader, stored)) for name in names},
    )


def remap(source: SourceMap, trace: Callable[[Shapes | None], Traced]) -> SourceMap:
    """An earlier map, for a run that may have moved between Plait's decoder and transformers' class."""
    if source.config is None:  # It lists only what that module stored under other names, so it cannot be traced again.
        fresh, kept = map_names(trace(None)), {key: source.tensors[key] for key in source.untrained}
        changes = {"tensors": kept | fresh.tensors, "shapes": fresh.shapes, "constants": fresh.constants}
        return source.model_copy(update=changes)
    traced = trace({key: tensor.shape for key, tensor in source.tensors.items()})
    used = {region.name for regions in traced.regions.values() for region in regions}
    if used <= source.shapes.keys() and source.shapes.items() <= traced.shapes.items():
        return source
    tensors = {
        key: it.model_copy(update={"regions": traced.regions.get(key, ())}) for key, it in source.tensors.items()
    }
    return source.model_copy(update={"tensors": tensors, "shapes": traced.shapes_named(tensors)})


def thawed_tensors(source: SourceMap, trace: Callable[[Shapes], Traced]) -> list[str]:
    """Those that an earlier map keeps as they came, and that now train. With that map their updates would be lost."""
    if not source.untrained:
        return []
    traced = trace({key: tensor.shape for key, tensor in source.tensors.items()})
    return [key for key in source.untrained if any(it.name not in traced.frozen for it in traced.regions.get(key, ()))]


def untrained_file(
    name: str, untrained: Mapping[str, StoredTensor], reader: FileReader, stored: Mapping[str, StoredTensor]
) -> Iterator[memoryview]:
    """The bytes of one of the files of `untrained`, made from the source's `stored` tensors."""
    entries = [Entry(key, it.dtype, it.shape) for key, it in untrained.items() if it.file == name]
    if lacking := [entry.key for entry in entries if entry.key not in stored]:
        raise Damage(f"the source no longer has {lacking[0]}")
    yield memoryview(make_header(name, entries, MARK)[0])
    for tensor in (stored[entry.key] for entry in entries):
        yield from reader.pieces(tensor.file, tensor.offset, tensor.nbytes)


def _add_unused_elements(tensors: dict[str, SourceTensor], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """A model may load a part of a tensor, such as a vocabulary without its padding. The rest becomes a constant."""
    constants = {}
    for key, tensor in tensors.items():
        if sum(region.numel for region in tensor.regions) < (numel := math.prod(tensor.shape)):
            unused, name = torch.ones(numel, dtype=torch.bool), f"{key}/unused"
            for region in tensor.regions:
                region.view("stored", unused, 0).fill_(False)
            constants[name] = read(key)[unused]
            more = find_regions(name, np.flatnonzero(unused.numpy()), np.arange(len(constants[name])))
            tensors[key] = tensor.model_copy(update={"regions": (*tensor.regions, *more)})
    return constants


def _could_be_rounded(values: Tensor) -> bool:
    halves = (DTYPES["BF16"], DTYPES["F16"]) if values.is_floating_point() else ()
    return any(not torch.equal(values.to(half).to(values.dtype), values) for half in halves)
