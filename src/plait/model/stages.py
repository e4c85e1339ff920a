"""Which layouts a model fits, and which layers each chunk of a pipeline gets."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, product

from plait.errors import PlaitError
from plait.layout.alignment import suits_flash
from plait.layout.degrees import Layout
from plait.model.architecture import Architecture

# The embedding does no matmul, but its large gradient is cleared, reduced and applied on the first stage.
_EMBEDDING_SHARE_OF_HEAD = 0.05
# Of one layer, forward and backward. An H100 needs about 2 ms for these, which leaves the host time to launch the next.
_FLOPS_THAT_HIDE_LAUNCHES = 1e12
# CUDA graphs cannot overlap the reduction, and with more gradients than this that may cost what they save.
_GRADIENT_BYTES_WORTH_EXPOSING = 2 << 30


def suits_cuda_graphs(model: Architecture, layout: Layout, seq_len: int, sequences: int, gradient_bytes: int) -> bool:
    """Whether CUDA graphs would gain, and a micro-batch needs no collective, no seeding and no loop over documents."""
    return (
        layout.size("pp", "tp", "sep") * layout.ep == 1
        and all(part.suits_cuda_graphs for part in model.parts)
        and not (model.tuning.dropout or any(layer.tuning.dropout for layer in model.kinds))
        and all(suits_flash(part.dim) and not part.dropout for part in model.attentions)
        and 3 * model.layer_flops(seq_len) * seq_len * sequences < _FLOPS_THAT_HIDE_LAUNCHES
        and (layout.world_size == 1 or gradient_bytes <= _GRADIENT_BYTES_WORTH_EXPOSING)
    )


def assign_layers(model: Architecture, layout: Layout, seq_len: int, counts: Sequence[int] = ()) -> list[range]:
    """Each chunk's layers: `counts` of them if the user chose, or else so that the stages cost the same."""
    if not counts:
        counts = _balance(model, layout, seq_len)
    elif len(counts) != layout.chunks or sum(counts) != len(model.layers) or 0 in counts[1:-1]:
        raise PlaitError(
            f"--pp-split needs {layout.chunks} numbers (pp x vpp) that add up to the model's "
            f"{len(model.layers)} layers; only the first and the last may be 0"
        )
    return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


def _balance(model: Architecture, layout: Layout, seq_len: int) -> list[int]:
    """Deal the layers out as if each were the mean one, and then correct for those that are not."""
    counts, costs, mean = [1] * layout.chunks, [1.0] * layout.chunks, model.layer_flops(seq_len)
    head = model.head.flops() / mean
    costs[0] += _EMBEDDING_SHARE_OF_HEAD * head
    costs[-1] += head
    for _ in range(len(model.layers) - layout.chunks):
        # Ties go to later stages, which hold fewer micro-batches at once.
        stage = min(reversed(range(layout.pp)), key=lambda stage: sum(costs[stage :: layout.pp]))
        chunk = min(range(stage, layout.chunks, layout.pp), key=costs.__getitem__)
        counts[chunk] += 1
        costs[chunk] += 1
    flops = {kind: sum(part.flops(seq_len) for part in kind.parts) for kind in model.kinds}
    if len(set(flops.values())) == 1:
        return counts
    layers = [flops[layer] / mean for layer in model.layers]
    layers[0] += _EMBEDDING_SHARE_OF_HEAD * head
    layers[-1] += head
    return _even_out(counts, layers, layout.pp)


def _even_out(counts: list[int], layer_costs: list[float], pp: int) -> list[int]:
    """Take a layer from the costliest stage and give one to any other chunk, for as long as that helps."""
    before = list(accumulate(layer_costs, initial=0.0))

    def stage_costs(counts: list[int]) -> list[float]:
        chunks = [before[stop] - before[start] for start, stop in pairwise(accumulate(counts, initial=0))]
        return [round(sum(chunks[stage::pp]), 6) for stage in range(pp)]  # So that equal stages tie.

    while True:
        costs, choices = stage_costs(counts), [counts]
        for source, target in product(range(costs.index(max(costs)), len(counts), pp), reversed(range(len(counts)))):
            if counts[source] > 1:
                choices.append([count - (chunk == source) + (chunk == target) for chunk, count in enumerate(counts)])
        if (best := min(choices, key=lambda it: sorted(stage_costs(it), reverse=True))) == counts:
            return counts
        counts = best


def first_trained_chunk(model: Architecture, chunk_layers: Sequence[range]) -> int:
    stops = [layers.stop for layers in chunk_layers[:-1]]
    return bisect_right(stops, model.first_trained)


def fits(model: Architecture, layout: Layout) -> bool:
    return _objection(model, layout) is None


def check_layout(model: Architecture, layout: Layout) -> None:
    if cause := _objection(model, layout):
        raise PlaitError(f"{cause}. The nearest layouts that work: {'; '.join(_nearest(model, layout))}")


def _objection(model: Architecture, layout: Layout) -> str | None:
    """Nothing has to divide. Every chunk just needs a layer, and every rank a share of each part."""
    if layout.chunks > len(model.layers):
        return f"pp x vpp is {layout.chunks} chunks, but the model has only {len(model.layers)} layers"
    if layout.ep > 1 and not model.experts:
        return f"ep is {layout.ep}, but the model has no experts"
    return next(filter(None, (part.objection(layout) for part in model.parts)), None)


def _nearest(model: Architecture, layout: Layout) -> list[str]:
    """Layouts on as many ranks, which give to sharding what the other axes cannot use."""

    def divisors(degree: int) -> list[int]:
        return [part for part in range(degree, 0, -1) if degree % part == 0]

    ranks = layout.world_size // layout.dp
    ep = next(degree for degree in divisors(layout.ep) if degree <= max(1, model.experts))
    candidates = [
        replace(layout, pp=pp, tp=tp, sep=sep, sharding=ranks // (pp * tp * sep), vpp=vpp if pp > 1 else 1, ep=ep)
        for pp in divisors(layout.pp)
        for tp in divisors(layout.tp)
        for sep in divisors(layout.sep)
        for vpp in [max(1, min(layout.vpp, len(model.layers) // pp))]
    ]
    working = sorted((found for found in candidates if fits(model, found)), key=lambda found: found.sharding)
    return [found.flags() for found in working[:3]]
