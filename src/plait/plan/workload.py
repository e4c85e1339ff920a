"""One step of training on one layout, and each rank's share of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from plait.config.train import ScheduleName
from plait.layout.alignment import token_multiple
from plait.layout.degrees import Layout, aligned_split
from plait.layout.heads import Heads
from plait.layout.shard_map import ShardMap
from plait.layout.shard_plan import DEFAULT_BUCKET_SIZE, ShardPlan
from plait.model.families import Architecture
from plait.model.shapes import assign_layers, parameter_specs
from plait.pipeline.schedules import Schedule, build_schedule


@dataclass(frozen=True)
class Workload:
    """Every sequence is taken to be one full document with a target at each token, which costs the most."""

    model: Architecture
    layout: Layout
    seq_len: int
    micro_batch_size: int = 1
    micro_batches: int = 1  # Per step, on each data rank.
    precision: str = "bf16"
    recompute: bool = False
    schedule: ScheduleName = "1f1b"
    device: str = "cuda"
    deterministic: bool = False
    overlap: bool = True
    pp_split: tuple[int, ...] = ()
    bucket_size: int = DEFAULT_BUCKET_SIZE

    @property
    def itemsize(self) -> int:
        return 4 if self.precision == "fp32" else 2

    @cached_property
    def tokens(self) -> int:
        """Of a micro-batch, with its padding."""
        multiple = token_multiple(self.layout, self.device, self.precision == "fp8")
        return math.ceil(self.micro_batch_size * self.seq_len / multiple) * multiple

    @property
    def segment(self) -> int:
        """The tokens that go through a rank's matmuls."""
        return self.tokens // self.layout.sep

    @property
    def residual_bytes(self) -> int:
        """A rank's part of what passes from layer to layer, and from stage to stage."""
        return self.segment // self.layout.tp * self.model.hidden_size * self.itemsize

    @cached_property
    def chunk_layers(self) -> list[range]:
        return _assign_layers(self.model, self.layout.pp, self.layout.vpp, self.seq_len, self.pp_split)

    def chunks_of(self, stage: int) -> range:
        return range(stage, self.layout.chunks, self.layout.pp)

    def share(self, rank: int) -> "Share":
        shares = _shares(self.model, self.layout.tp, self.layout.sep)
        return shares[rank % len(shares)]

    @cached_property
    def busiest(self) -> int:
        """The rank of the first stage with the most weights and heads. Where all divides, that is rank 0."""
        return _busiest(self.model, self.layout.tp, self.layout.sep)

    @cached_property
    def busiest_share(self) -> "Share":
        return self.share(self.busiest)

    @cached_property
    def shard_map(self) -> Callable[[int], ShardMap]:
        specs = parameter_specs(self.model, self.layout.tp, self.chunk_layers)
        return cache(ShardPlan(specs, self.layout, self.bucket_size).map)

    @cached_property
    def chunk_parameters(self) -> list[int]:
        """What each chunk holds on its busiest rank, less the shard map's padding, and far quicker to get."""
        share, hidden = self.busiest_share, self.model.hidden_size
        counts = [len(layers) * share.layer_parameters for layers in self.chunk_layers]
        counts[0] += share.vocabulary * hidden
        counts[-1] += 0 if self.model.tie_word_embeddings and self.layout.pp == 1 else share.vocabulary * hidden
        return counts

    @property
    def played_micro_batches(self) -> int:
        """A long schedule only repeats itself, so a few rounds of the same length stand for it."""
        pp, count = self.layout.pp, self.micro_batches

        def longest_round(count: int) -> int:
            return math.ceil(count / (count // pp))

        return next((few for few in range(3 * pp, count) if longest_round(few) == longest_round(count)), count)

    def actions(self) -> Schedule:
        return _build_schedule(self.schedule, self.layout.pp, self.layout.vpp, self.played_micro_batches)

    def flags(self) -> str:
        return " ".join(
            [
                *self.layout.flags().split(),
                *(["--schedule", self.schedule] if self.schedule == "zero-bubble" else []),
                *(["--pp-split", *map(str, self.pp_split)] if self.pp_split else []),
                *("--micro-batch-size", str(self.micro_batch_size)),
                *(["--recompute"] if self.recompute else []),
            ]
        )


class Share(NamedTuple):
    """Of a layer, at one place on tp and sep."""

    projected: Heads  # Those that its matrices make.
    attended: Heads  # Those that it attends with, after the sep ranks' trade.
    traded: int  # The fused heads that all of its sep ranks attend with, together.
    inner: int
    vocabulary: int
    layer_parameters: int


# A search meets the same few of each again and again.
_build_schedule = lru_cache(64)(build_schedule)


@lru_cache(256)
def _assign_layers(model: Architecture, pp: int, vpp: int, seq_len: int, counts: tuple[int, ...]) -> list[range]:
    return assign_layers(model, Layout(pp=pp, vpp=vpp), seq_len, counts)


@lru_cache(256)
def _shares(model: Architecture, tp: int, sep: int) -> list[Share]:
    """By rank: tp and sep are the fastest axes."""
    projected = Heads.of(model.num_attention_heads, model.num_key_value_heads, tp)
    attended = Heads.of(model.num_attention_heads, model.num_key_value_heads, tp * sep)
    layer = [spec for spec in parameter_specs(model, tp, [range(1)]) if spec.name.startswith("model.layers.")]
    shares = []
    for index, (inner, vocabulary) in enumerate(
        zip(aligned_split(model.intermediate_size, tp), aligned_split(model.vocab_size, tp), strict=True)
    ):
        peers = attended[index * sep :][:sep]
        sizes = len(inner), len(vocabulary), sum(math.prod(spec.local_shape(index)) for spec in layer)
        shares.append([Share(projected[index], heads, sum(peer.fused for peer in peers), *sizes) for heads in peers])
    return [share for same_sep in zip(*shares, strict=True) for share in same_sep]


@lru_cache(256)
def _busiest(model: Architecture, tp: int, sep: int) -> int:
    shares = _shares(model, tp, sep)
    return max(range(tp * sep), key=lambda rank: (shares[rank].layer_parameters, shares[rank].attended.fused))
