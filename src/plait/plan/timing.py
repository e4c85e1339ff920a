"""An estimate of a step's time: each chunk's work and traffic, priced and then played by the simulator."""

import math
from functools import lru_cache
from typing import NamedTuple

from plait.layout.alignment import suits_flash
from plait.layout.degrees import SHARD_AXES
from plait.model import shapes
from plait.pipeline.simulator import Costs, simulate
from plait.plan.cluster import Cluster, Link
from plait.plan.traffic import sep_bytes, tp_bytes
from plait.plan.workload import Workload

# Assumed, not measured.
_MATMUL_EFFICIENCY = 0.55
_FP32_SPEED = 1 / 15  # Without tensor cores.
_FP8_SPEED = 1.5  # Of the blocks' matmuls: twice the peak, less the casts.
_LAUNCH = 4e-4  # The host's seconds to queue one pass through one layer.
# A search asks for the same one again and again.
_layer_flops = lru_cache(8)(shapes.layer_flops)


class Timing(NamedTuple):
    seconds: float
    bubble: float  # The share of the pipeline's time in which a stage waits.


class Prices:
    """Seconds, by chunk."""

    def __init__(self, work: Workload, cluster: Cluster) -> None:
        self.work, self.cluster, layout = work, cluster, work.layout
        self.parameters = work.chunk_parameters
        self.flops = cluster.gpu.flops * _MATMUL_EFFICIENCY * (_FP32_SPEED if work.precision == "fp32" else 1)
        layer = self._layer()
        self.forward, self.backward, self.weight_grad = (
            [len(layers) * seconds for layers in work.chunk_layers] for seconds in layer
        )
        # The head makes its gradients in its forward pass.
        head = work.busiest_share.vocabulary * work.model.hidden_size
        self.forward[-1] += self._matmul(6 * head, 12 * head)
        shards, ring, tree = layout.size(*SHARD_AXES), cluster.ring(layout, *SHARD_AXES), cluster.tree(layout, "dp")
        cut, buckets = 1 / shards, 1 / work.bucket_size
        reduce = ring.seconds(4 * (1 - cut), buckets) + tree.seconds(8 * cut * (1 - 1 / layout.dp), buckets)
        gather = ring.seconds(work.itemsize * (1 - cut), buckets)
        self.reduce, self.gather = ([count * each for count in self.parameters] for each in (reduce, gather))
        self.busy = self._by_stage(self.forward, self.backward, self.weight_grad)

    def rough(self) -> float:
        """A formula in place of the simulator, to choose what is worth simulating."""
        work, pp = self.work, self.work.layout.pp
        ramp = (sum(self.busy) - max(self.busy)) / work.layout.vpp / (3 if work.schedule == "zero-bubble" else 1)
        computing = max(work.micro_batches * max(self.busy) + ramp, sum(self.busy) - sum(self.weight_grad))
        reducing = max(0.0, max(self._by_stage(self.reduce)) - self.busy[0] / 2)
        return computing + 2 * (pp - 1) * self._transfer(0) + reducing + self._gathering() + self._update()

    def simulated(self) -> Timing:
        work, chunks = self.work, range(self.work.layout.chunks)
        costs = Costs(
            forward=self.forward,
            backward=self.backward,
            weight_grad=self.weight_grad,
            transfer=[self._transfer(chunk) for chunk in chunks],
            reduce=self.reduce if work.overlap else 0.0,
            buckets=math.ceil(max(self.parameters) / work.bucket_size),
        )
        played = simulate(work.actions(), costs)
        pipeline = played.step_time - played.exposed_reduce
        pipeline += (work.micro_batches - work.played_micro_batches) * max(self.busy)
        reducing = played.exposed_reduce if work.overlap else max(self._by_stage(self.reduce))
        bubble = 1 - work.micro_batches * sum(self.busy) / (work.layout.pp * pipeline)
        return Timing(pipeline + reducing + self._gathering() + self._update(), max(0.0, bubble))

    def _layer(self) -> tuple[float, float, float]:
        """One micro-batch's forward pass, input gradients and weight gradients."""
        work, cluster, model = self.work, self.cluster, self.work.model
        share, tp, sep = work.busiest_share, tp_bytes(work), sep_bytes(work, work.busiest)
        weights, cost = share.layer_parameters, 2 / (_FP8_SPEED if work.precision == "fp8" else 1)
        attention = (_layer_flops(model, work.seq_len) - _layer_flops(model, 1)) * work.tokens / self.flops
        attention *= len(share.attended.query) / model.num_attention_heads
        ring, trade = cluster.ring(work.layout, "tp"), cluster.all_to_all(work.layout, "sep")
        forward = self._matmul(cost * weights, work.itemsize * weights) + attention
        backward = forward + 1.5 * attention  # Flash attention makes its scores again.
        forward += ring.seconds(tp.forward, 4) + trade.seconds(sep.forward, 2)
        # Four of the backward pass's six tp collectives run beside a matmul; two, if weight gradients are put off.
        exposed = 4 if work.schedule == "zero-bubble" else 2
        backward += ring.seconds(tp.backward * exposed / 6, exposed) + trade.seconds(sep.backward, 2)
        if work.recompute:  # The replay stops short of down_proj.
            down = share.inner * model.hidden_size
            backward += forward - self._matmul(cost * down, work.itemsize * down) - ring.seconds(tp.forward / 4)
        launch = 0 if self._replays() else _LAUNCH
        return max(forward, launch), max(backward, launch), self._matmul(cost * weights, 8 * weights)

    def _replays(self) -> bool:
        """Whether the micro-batches would run as CUDA graphs."""
        work, gradient_bytes = self.work, 4 * sum(self.parameters)
        has_flash = work.device == "cuda" and work.precision != "fp32" and suits_flash(work.model.head_dim)
        suits = shapes.suits_replay(work.model, work.layout, work.seq_len, work.micro_batch_size, gradient_bytes)
        return suits and has_flash and not work.deterministic

    def _matmul(self, flops_per_token: float, moved: float) -> float:
        """Weights are read, and gradients read and written, however few the tokens. The slower of the two dominates."""
        return math.hypot(flops_per_token * self.work.segment / self.flops, moved / self.cluster.gpu.memory_speed)

    def _transfer(self, chunk: int) -> float:
        return self._between(chunk, chunk + 1).seconds(self.work.residual_bytes)

    def _between(self, *chunks: int) -> Link:
        layout = self.work.layout
        return self.cluster.between(*(chunk % layout.pp * layout.stride("pp") for chunk in chunks))

    def _gathering(self) -> float:
        """What the first forward pass waits for its parameters. Later chunks' arrive while the pipeline fills."""
        return max(0.0, self.gather[0] - self.forward[0]) if self.work.overlap else max(self._by_stage(self.gather))

    def _update(self) -> float:
        """AdamW reads and writes its cut; all gradients are cleared; the ends of a pipeline trade a tied weight's."""
        work, shards = self.work, self.work.layout.size(*SHARD_AXES)
        seconds = max(self._by_stage(self.parameters)) * (4 + 38 / shards) / self.cluster.gpu.memory_speed
        if work.model.tie_word_embeddings and work.layout.pp > 1:
            tied = work.busiest_share.vocabulary * work.model.hidden_size
            seconds += self._between(0, -1).seconds(4 * tied / shards)
        return seconds

    def _by_stage(self, *rows: list[float] | list[int]) -> list[float]:
        pp = self.work.layout.pp
        return [sum(sum(row[stage::pp]) for row in rows) for stage in range(pp)]
