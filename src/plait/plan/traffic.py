"""The bytes that a rank sends in a step, as its groups count them."""

from typing import NamedTuple

from plait.layout.degrees import SHARD_AXES
from plait.plan.workload import Workload


class Traffic(NamedTuple):
    tp: int
    sep: int  # The trade of tokens for heads. The sep ranks' gradients and parameters count under `sharding`.
    pp: int
    sharding: int
    dp: int
    world: int  # The gradients of weights that are held more than once, and the norm.


class Passes(NamedTuple):
    forward: int
    backward: int


def traffic(work: Workload, rank: int) -> Traffic:
    layout, shard_map = work.layout, work.shard_map(rank)
    chunks, shards = work.chunks_of(layout.index(rank, "pp")), layout.size(*SHARD_AXES)
    layers = sum(len(work.chunk_layers[chunk]) for chunk in chunks)
    first, last = 0 in chunks, layout.chunks - 1 in chunks

    def in_layers(passes: Passes) -> int:
        return layers * ((1 + work.recompute) * passes.forward + passes.backward)

    # The embedding and the head each scatter once and gather once; the head also shares each token's log-sum-exp.
    ends = (layout.tp - 1) * (2 * (first + last) * work.residual_bytes + last * 4 * work.segment)
    unreplayed = work.recompute * layers * (layout.tp - 1) * work.residual_bytes  # A replay skips the last scatter.
    copied = sum(len(span.flat) for spans in shard_map.replicas.values() for span in spans)
    return Traffic(
        tp=work.micro_batches * (in_layers(tp_bytes(work)) + ends - unreplayed),
        sep=work.micro_batches * in_layers(sep_bytes(work, rank)),
        pp=work.micro_batches * (2 * len(chunks) - first - last) * work.residual_bytes,
        sharding=(shards - 1) * shard_map.state_size * (4 + work.itemsize),
        dp=sum(_all_reduced(4 * len(bucket.flat) // shards, layout.dp) for bucket in shard_map.buckets),
        world=4 * copied + _all_reduced(8 * (3 + layout.world_size), layout.world_size),
    )


def tp_bytes(work: Workload) -> Passes:
    """Of one micro-batch in one layer. The backward pass also gathers again the inputs that were not kept."""
    collective = (work.layout.tp - 1) * work.residual_bytes
    return Passes(4 * collective, 6 * collective)


def sep_bytes(work: Workload, rank: int) -> Passes:
    """Of one micro-batch in one layer."""
    share, others = work.share(rank), work.layout.sep - 1
    head, queries = work.segment * work.model.head_dim * work.itemsize, len(share.attended.query)
    return Passes(
        head * (share.traded - share.attended.fused + others * queries),
        head * (len(share.projected.query) - queries + others * share.attended.fused),
    )


def _all_reduced(size: int, ranks: int) -> int:
    return 2 * size * (ranks - 1) // ranks
