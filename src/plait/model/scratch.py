"""Initial weights that depend on the seed, the tensor's name and the element's place, and so not on the layout."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import xxhash
from torch import Tensor

from plait.layout.shard_map import Extent
from plait.model.architecture import Architecture
from plait.model.parts.part import Draw
from plait.model.parts.tuning import A, B
from plait.state.buffers import FlatBuffers

_BLOCK = 1 << 16  # Elements per seed, so that a rank draws little more than it owns.
_BATCH = 1 << 20  # Elements that a thread draws at once.


def initialise(model: Architecture, buffers: FlatBuffers, seed: int) -> None:
    """Fill the owned weights as transformers would: normal matrices, norms that scale by one, and zero biases."""
    constants, draws, tables = model.constants, model.draws, {table.name: table for table in model.embedding.tables}

    def normal(generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.standard_normal(count, np.float32) * np.float32(model.initializer_range)

    def draw(name: str, start: int, stop: int) -> np.ndarray:
        if name in constants:
            return np.full(stop - start, constants[name], np.float32)
        values = _drawn(draws.get(name, normal), seed, name, start, stop)
        if (embedding := tables.get(name)) and embedding.pad_token_id is not None:  # Its row is zero too.
            row = embedding.pad_token_id % embedding.vocabulary * embedding.hidden - start
            values[max(row, 0) : max(row + embedding.hidden, 0)] = 0
        return values

    _fill(buffers.master, buffers.map.owned, draw)
    _fill(buffers.parameters.detach(), buffers.map.owned_frozen, draw)


def initialise_adapter(buffers: FlatBuffers, seed: int) -> None:
    """Fill its owned masters as peft would: A is uniform within 1 / sqrt(inputs), and B is zero."""

    def uniform(generator: np.random.Generator, count: int) -> np.ndarray:
        return 2 * generator.random(count, np.float32) - 1

    def draw(name: str, start: int, stop: int) -> np.ndarray:
        if name.endswith(B):
            return np.zeros(stop - start, np.float32)
        return _drawn(uniform, seed, name, start, stop) * np.float32(buffers.plan.tensors[name].shape[1] ** -0.5)

    _fill(buffers.master, [extent for extent in buffers.map.owned if extent.name.endswith((A, B))], draw)


def _drawn(draw: Draw, seed: int, name: str, start: int, stop: int) -> np.ndarray:
    key = [seed % 2**64, xxhash.xxh3_64_intdigest(name.encode())]
    blocks = range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
    drawn = np.concatenate([draw(np.random.default_rng([*key, n]), _BLOCK) for n in blocks])
    return drawn[start % _BLOCK :][: stop - start]


def _fill(buffer: Tensor, extents: Iterable[Extent], draw: Callable[[str, int, int], np.ndarray]) -> None:
    def fill(extent: Extent) -> None:
        values = torch.from_numpy(draw(extent.name, extent.start, extent.stop))
        target = buffer[extent.offset : extent.offset + extent.size].view(extent.rows, extent.width)
        target.copy_(values.as_strided(target.shape, (extent.stride, 1)))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fill, (part for extent in extents for part in _batches(extent))))


def _batches(extent: Extent) -> list[Extent]:
    name, start, rows, width, stride, offset = extent
    if rows == 1:
        return [
            Extent(name, start + at, 1, min(_BATCH, width - at), stride, offset + at) for at in range(0, width, _BATCH)
        ]
    step = max(1, _BATCH // stride)
    return [
        Extent(name, start + row * stride, min(step, rows - row), width, stride, offset + row * width)
        for row in range(0, rows, step)
    ]
