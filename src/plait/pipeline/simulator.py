"""A schedule's step time, bubble and live micro-batches, worked out from its actions' costs with no model."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.pipeline.schedules import Action, Op, Schedule, ScheduleError

PerChunk = float | Sequence[float]


@dataclass(frozen=True)
class Costs:
    """Times in any one unit: a number for all chunks, or a number for each."""

    forward: PerChunk = 1.0
    backward: PerChunk = 1.0  # Input gradients alone.
    weight_grad: PerChunk = 1.0  # Part of BACKWARD in a schedule with no WEIGHT_GRAD actions.
    transfer: PerChunk = 0.0  # One tensor, either way, between this chunk and the next.
    reduce: PerChunk = 0.0
    size: PerChunk = 1.0  # What a live micro-batch holds in this chunk, in any unit of memory.
    buckets: int = 1  # Per chunk. All but the last can start while the chunk's last gradients are being made.


class Interval(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    timeline: list[list[Interval]]  # Per stage: computation, and beside it the stage's sends and reductions.
    step_time: float
    bubble: float  # The share of the stages' time, up to the last computation's end, in which they compute nothing.
    exposed_reduce: float  # How long reductions go on after that end.
    peak_live: list[float]  # Per stage, the most (chunk, micro-batch) pairs held at once, weighted by `Costs.size`.


def simulate(schedule: Schedule, costs: Costs) -> Simulation:
    """Play a sound schedule as the executor runs it, over links that behave as NCCL's do.

    A stage posts transfers without waiting, and waits only for a tensor that it needs. A transfer starts once both
    ends have posted it and the earlier ones between that pair of stages, in either direction, are over.
    """
    step = _Step(schedule, costs)
    while any(stage.todo for stage in step.stages):
        if not sum(step.advance(stage) for stage in step.stages):
            raise ScheduleError(f"deadlock at {[stage.todo[0] for stage in step.stages if stage.todo]}")
    computed = max(stage.clock for stage in step.stages)
    step_time = max(computed, *(stage.collectives_end for stage in step.stages))
    busy = sum(stage.busy for stage in step.stages)
    return Simulation(
        timeline=[stage.intervals for stage in step.stages],
        step_time=step_time,
        bubble=max(0.0, 1 - busy / (len(schedule) * computed)) if computed else 0.0,
        exposed_reduce=step_time - computed,
        peak_live=[stage.peak for stage in step.stages],
    )


@dataclass
class _Stage:
    index: int
    todo: deque[Action]
    intervals: list[Interval] = field(default_factory=list)
    last_computed: Interval | None = None
    clock: float = 0.0
    collectives_end: float = 0.0
    busy: float = 0.0
    live: float = 0.0
    peak: float = 0.0


@dataclass
class _Link:
    """Between two stages. Whichever is ahead has its transfers waiting here, each with the time of its posting."""

    waiting: deque[tuple[_Stage, Action, float]] = field(default_factory=deque)
    free_at: float = 0.0


class _Step:
    def __init__(self, schedule: Schedule, costs: Costs) -> None:
        self.stages = [_Stage(index, deque(actions)) for index, actions in enumerate(schedule)]
        self.chunks = 1 + max(action.chunk for actions in schedule for action in actions)
        self.buckets = costs.buckets
        self.forward, self.backward = self._each(costs.forward), self._each(costs.backward)
        self.weight_grad, self.transfer = self._each(costs.weight_grad), self._each(costs.transfer)
        self.reduce, self.size = self._each(costs.reduce), self._each(costs.size)

        # The action after which a micro-batch holds no more memory.
        ops = [action.op for action in schedule[0]]
        self.release = next(op for op in (Op.WEIGHT_GRAD, Op.BACKWARD, Op.FORWARD) if op in ops)
        if self.release is Op.BACKWARD:
            self.backward = [inputs + weights for inputs, weights in zip(self.backward, self.weight_grad, strict=True)]

        self.links = {(low, high): _Link() for high in range(len(schedule)) for low in (0, high - 1)}
        self.arrivals: dict[tuple[bool, int, int], float] = {}  # By (is a gradient, receiving chunk, micro-batch).

    def _each(self, cost: PerChunk) -> list[float]:
        each = list(cost) if isinstance(cost, Sequence) else [cost] * self.chunks
        if len(each) != self.chunks:
            raise ValueError(f"{len(each)} costs were given for {self.chunks} chunks")
        return each

    def advance(self, stage: _Stage) -> int:
        """Run the stage until it needs a tensor that is not on its way yet. Returns how many actions it ran."""
        before = len(stage.todo)
        while stage.todo:
            action = stage.todo[0]
            op, chunk, micro_batch = action
            if op is Op.FORWARD or op is Op.BACKWARD:
                back = op is Op.BACKWARD
                at_the_edge = chunk == (self.chunks - 1 if back else 0)
                arrival = 0.0 if at_the_edge else self.arrivals.pop((back, chunk, micro_batch), None)
                if arrival is None:
                    break
                self._compute(stage, action, arrival, self.backward[chunk] if back else self.forward[chunk])
            elif op is Op.WEIGHT_GRAD:
                self._compute(stage, action, 0.0, self.weight_grad[chunk])
            elif op is Op.REDUCE:
                self._reduce(stage, action)
            else:
                self._post(stage, action)
            stage.todo.popleft()
        return before - len(stage.todo)

    def _compute(self, stage: _Stage, action: Action, ready: float, cost: float) -> None:
        start = max(stage.clock, ready)
        stage.clock = start + cost
        stage.busy += cost
        stage.last_computed = Interval(action, start, stage.clock)
        stage.intervals.append(stage.last_computed)
        if action.op is Op.FORWARD:
            stage.live += self.size[action.chunk]
            stage.peak = max(stage.peak, stage.live)
        if action.op is self.release:
            stage.live -= self.size[action.chunk]

    def _reduce(self, stage: _Stage, action: Action) -> None:
        cost, first_bucket, last = self.reduce[action.chunk], stage.clock, stage.last_computed
        if last and last.action.chunk == action.chunk:
            first_bucket = last.start + (last.end - last.start) / self.buckets
        start = max(stage.collectives_end, first_bucket)
        stage.collectives_end = max(start + cost, stage.clock + cost / self.buckets)
        stage.intervals.append(Interval(action, start, stage.collectives_end))

    def _post(self, stage: _Stage, action: Action) -> None:
        with_next = action.op is Op.SEND_ACTIVATION or action.op is Op.RECV_GRADIENT
        peer = (action.chunk + (1 if with_next else -1)) % len(self.stages)
        link = self.links[(stage.index, peer) if stage.index < peer else (peer, stage.index)]
        if not link.waiting or link.waiting[0][0] is stage:
            link.waiting.append((stage, action, stage.clock))
            return
        other, counterpart, posted = link.waiting.popleft()
        sending = action.op is Op.SEND_ACTIVATION or action.op is Op.SEND_GRADIENT
        sender, send, receive = (stage, action, counterpart) if sending else (other, counterpart, action)
        start = max(link.free_at, posted, stage.clock)
        link.free_at = start + self.transfer[min(send.chunk, receive.chunk)]
        self.arrivals[receive.op is Op.RECV_GRADIENT, receive.chunk, receive.micro_batch] = link.free_at
        sender.intervals.append(Interval(send, start, link.free_at))
