"""A rank's memory. Its buffers are exact; the rest follows, tensor by tensor, what the decoder keeps and makes."""

from functools import cached_property
from typing import NamedTuple

from plait.layout.degrees import SHARD_AXES
from plait.pipeline.actions import Op
from plait.plan.workload import Share, Workload

# As in the head and the executor, which import torch. The tests hold them equal.
LOGITS_AT_ONCE = {"cuda": 1 << 29, "cpu": 1 << 22}
SENDS_IN_FLIGHT = 4
# A checkpoint goes through the host's memory in rounds of 16 MiB: one being written, one gathered and one sent.
_STREAMING = 48 << 20


class Memory(NamedTuple):
    """In bytes."""

    parameters: int
    gradients: int
    state: int
    activations: int  # The most that is held from one action of the schedule to the next.
    temporaries: int  # What the fullest moment adds to that.

    @property
    def buffers(self) -> int:
        return self.parameters + self.gradients + self.state

    @property
    def peak(self) -> int:
        return sum(self)


def memory(work: Workload, rank: int) -> Memory:
    shard_map, shards = work.shard_map(rank), work.layout.size(*SHARD_AXES)
    held, peak = Activations(work, work.share(rank)).play(work.layout.index(rank, "pp"))
    if work.device == "cpu":  # A reduction lands the other ranks' cuts beside the bucket; NCCL's is in place.
        peak += 4 * max(len(bucket.flat) for bucket in shard_map.buckets) * (shards - 1) // shards
    # Weights that are held more than once are summed, from a packed copy of ours and theirs, when all else is gone.
    summing = 8 * sum(len(span.flat) for spans in shard_map.replicas.values() for span in spans)
    streaming = min(_STREAMING, 16 * shard_map.parameter_size) if work.device == "cpu" else 0
    sizes = work.itemsize * shard_map.parameter_size, 4 * shard_map.gradient_size, 12 * shard_map.state_size
    return Memory(*sizes, activations=held, temporaries=max(peak, summing, streaming) - held)


def fullest(work: Workload) -> Memory:
    return memory(work, fullest_rank(work))


def fullest_rank(work: Workload) -> int:
    pp = work.layout.pp
    stages = {max(range(pp), key=lambda stage: rough_peak(work, stage))}
    if work.model.tie_word_embeddings:  # Only the shard map knows what summing its two copies takes.
        stages |= {0, pp - 1}
    ranks = (work.layout.move(work.busiest, pp=stage) for stage in sorted(stages))
    return max(ranks, key=lambda rank: memory(work, rank).peak)


def rough_buffers(work: Workload, stage: int) -> float:
    per_parameter = work.itemsize + 4 + 12 / work.layout.size(*SHARD_AXES)
    return per_parameter * sum(work.chunk_parameters[stage :: work.layout.pp])


def rough_peak(work: Workload, stage: int) -> float:
    """Of a stage's busiest rank, without the shard map, which is slow to make."""
    return rough_buffers(work, stage) + Activations(work, work.busiest_share).play(stage)[1]


class Activations:
    """The bytes that one micro-batch costs a rank."""

    def __init__(self, work: Workload, share: Share) -> None:
        self.work, self.share = work, share
        self.on_cpu = work.device == "cpu"
        self.fused = not self.on_cpu and not work.deterministic
        self.widens = work.itemsize < 4  # Kernels that are not fused then make fp32 copies.
        self.residual = work.residual_bytes
        self.gathered = work.residual_bytes * work.layout.tp
        self.inner = work.segment * self.share.inner * work.itemsize
        self.projected_head = work.segment * work.model.head_dim * work.itemsize
        self.attended = len(share.projected.query) * self.projected_head  # The input of o_proj.
        # Otherwise o_proj keeps the very output that attention does.
        self.copies_attended = work.layout.sep > 1 or (self.on_cpu and self.widens)

    def play(self, stage: int) -> tuple[int, int]:
        """The most that the stage holds between the actions of a step, and the most during them."""
        work, chunks = self.work, self.work.chunks_of(stage)
        kept, owed = ({chunk: size(chunk) for chunk in chunks} for size in (self.kept, self.owed))
        last, held, most, peak, sends = work.layout.chunks - 1, self.weight_casts(stage), 0, 0, 0
        for op, chunk, _ in work.actions()[stage]:
            if op is Op.FORWARD:
                held += kept[chunk]
                peak = max(peak, held + (self._head if chunk == last else 0))
            elif op is Op.BACKWARD:
                # Layer by layer, what was kept makes way for what is owed, which may be more.
                growth = max(0, owed[chunk] - kept[chunk] - (self._owed_by_layer if work.recompute else 0))
                peak = max(peak, held + growth + self._backward)
                held += owed[chunk] - kept[chunk] - (self.residual if chunk < last else 0)
            elif op is Op.WEIGHT_GRAD:
                held -= owed[chunk]
            elif op is Op.RECV_GRADIENT or (op is Op.SEND_GRADIENT and (sends := sends + 1) <= SENDS_IN_FLIGHT // 2):
                held += self.residual
            most = max(most, held)
        return most, max(most, peak) + 4 * work.seq_len * work.model.head_dim  # The rotary table.

    def kept(self, chunk: int) -> int:
        """From a chunk's forward pass to its backward pass."""
        work, layers = self.work, self.work.chunk_layers[chunk]
        size = self.residual + 4 * work.tokens * work.model.head_dim  # The output, and the tokens' rotary angles.
        if work.recompute:
            size += len(layers) * self.residual
        else:
            spared = self._spared_by_casts - (0 if self.copies_attended else self.attended)
            size += len(layers) * self._layer - self._casting(layers) * spared
            size += sum(map(self._mask, work.model.windows[layers.start : layers.stop])) if self.on_cpu else 0
        if chunk == 0:  # Like the head's gradient, the embedding's output is a view of all tp ranks' tokens.
            size += self.gathered - self.residual
        if chunk == len(work.chunk_layers) - 1:
            size += self.residual + self.gathered
        return size

    def owed(self, chunk: int) -> int:
        """From a chunk's backward pass to its weight gradients, if the schedule puts those off."""
        if self.work.schedule != "zero-bubble":
            return 0
        layers = self.work.chunk_layers[chunk]
        return len(layers) * self._owed_by_layer - self._casting(layers) * self._spared_by_casts

    def weight_casts(self, stage: int) -> int:
        """fp8 holds each of the blocks' matrices in 8 bits, both ways round, until the step's last backward pass."""
        layers = sum(map(len, self.work.chunk_layers[stage :: self.work.layout.pp]))
        return 2 * layers * self.share.layer_parameters if self.work.precision == "fp8" else 0

    def _casting(self, layers: range) -> int:
        """How many of them keep their linears' inputs in 8 bits. The model's last layer runs forward in bf16."""
        return len(layers) - (self.work.model.num_hidden_layers - 1 in layers) if self.work.precision == "fp8" else 0

    @cached_property
    def _spared_by_casts(self) -> int:
        """Half of a layer's four inputs. Under tp the norms' outputs stay in bf16, to be gathered again."""
        normed = 2 * self.residual if self.work.layout.tp == 1 else 0
        return (normed + self.attended + self.inner) // 2

    @cached_property
    def _owed_by_layer(self) -> int:
        """Each matrix's input and its output's gradient, for the tokens of all tp ranks."""
        return 4 * self.gathered + 3 * self.inner + self.share.projected.fused * self.projected_head + self.attended

    @cached_property
    def _layer(self) -> int:
        """Two norms' inputs and outputs; gate, up and their product; and attention's."""
        work, heads = self.work, self.share.attended
        queries, head = len(heads.query), work.tokens * work.model.head_dim
        # In fp32 a GPU has no flash kernel, and the next best needs a KV head for each query head.
        keys = len(heads.kv) if heads.regular and (self.on_cpu or self.widens) else queries
        # Queries, keys, values and the output, which the CPU has in fp32; and each query's log-sum-exp.
        attention = 2 * (queries + keys) * head * (4 if self.on_cpu else work.itemsize) + 4 * work.tokens * queries
        if self.copies_attended:
            attention += self.attended
        if work.model.qk_norm:
            attention += heads.fused * head * work.itemsize + 4 * work.tokens * (queries + len(heads.kv))
        if self.on_cpu and work.model.attention_dropout:  # With no flash kernel for that, torch keeps every score.
            attention += 3 * 4 * work.tokens * work.seq_len * queries
        return 4 * self.residual + 3 * self.inner + attention

    def _mask(self, window: int | None) -> int:
        return 4 * self.work.seq_len**2 if window and window < self.work.seq_len else 0

    @cached_property
    def _backward(self) -> int:
        """The most that a backward pass adds to what was kept. That is in the MLP of the first layer that it meets."""
        work, elements = self.work, self.inner // self.work.itemsize
        swiglu = 2 * self.inner if self.fused else elements * (24 if self.widens else 16)
        matmul = 2 * self.gathered - self.inner
        if self.on_cpu and self.widens:  # Both operands of gate_up's matmul, and its result, in fp32.
            matmul += 8 * self.share.inner * work.model.hidden_size + 8 * elements + 2 * self.gathered
        if work.precision == "fp8":  # Its weight gradient comes in bf16, from operands cast both ways round.
            matmul += 4 * self.share.inner * work.model.hidden_size + 2 * self.inner + self.gathered
        again = self._layer + self._mask(min(filter(None, work.model.windows), default=None)) * self.on_cpu
        return self.residual + max(swiglu, matmul) + (again if work.recompute else 0)

    @cached_property
    def _head(self) -> int:
        """What the loss adds, for the slice of the logits that exists at once."""
        work, columns = self.work, self.share.vocabulary
        logits = columns * min(work.segment, max(256, LOGITS_AT_ONCE[work.device] // columns // 256 * 256))
        size = logits * (work.itemsize + (0 if self.fused else 9))
        if self.on_cpu and self.widens:
            size = max(size, 4 * columns * work.model.hidden_size + 6 * logits)
        return size + self.gathered * (2 if work.layout.tp > 1 else 1)
