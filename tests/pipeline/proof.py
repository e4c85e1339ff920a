"""The proof that a schedule does all of a step's work, in a right order, and cannot deadlock."""

from collections import deque

from plait.pipeline.schedules import Action, Op, Schedule, ScheduleError

REPLICAS = 2

# A blocking call: the ranks that must all be making it at once, and what each of them must take it for.
_Call = tuple[tuple[int, ...], object]


def check(schedule: Schedule) -> None:
    """Raise `ScheduleError` unless the schedule is complete and runs to its end when every communication blocks."""
    _check_complete(schedule)
    _check_progress([_calls(schedule, stage, replica) for replica in range(REPLICAS) for stage in range(len(schedule))])


def _check_complete(schedule: Schedule) -> None:
    pp = len(schedule)
    if not schedule or not all(schedule):
        raise ScheduleError("a stage has nothing to do")
    chunks = 1 + max(action.chunk for actions in schedule for action in actions)
    micro_batches = 1 + max(action.micro_batch for actions in schedule for action in actions)
    ops = {action.op for actions in schedule for action in actions}
    for stage, actions in enumerate(schedule):
        needs = {chunk: _prerequisites(chunk, chunks, ops) for chunk in range(stage, chunks, pp)}
        done = {chunk: dict.fromkeys(needs[chunk], 0) for chunk in needs}
        for action in actions:
            op, chunk, micro_batch = action
            counts = done.get(chunk, {})
            if counts.get(op) != micro_batch or (op is Op.REDUCE and micro_batch):
                raise ScheduleError(f"stage {stage}: {action} is misplaced, repeated or out of micro-batch order")
            for earlier in needs[chunk][op]:
                if counts[earlier] <= (micro_batches - 1 if op is Op.REDUCE else micro_batch):
                    raise ScheduleError(f"stage {stage}: {action} comes before the {earlier.value} that it needs")
            counts[op] += 1
        for chunk, counts in done.items():
            for op, count in counts.items():
                if count != (1 if op is Op.REDUCE else micro_batches):
                    raise ScheduleError(f"stage {stage}: {Action(op, chunk, count)} is missing")


def _prerequisites(chunk: int, chunks: int, ops: set[Op]) -> dict[Op, list[Op]]:
    """The kinds of action that a chunk must run, each with the kinds that must come before it."""
    needs = {Op.RECV_ACTIVATION: [], Op.FORWARD: [Op.RECV_ACTIVATION], Op.SEND_ACTIVATION: [Op.FORWARD]}
    if Op.BACKWARD in ops:
        needs |= {Op.RECV_GRADIENT: [], Op.BACKWARD: [Op.FORWARD, Op.RECV_GRADIENT], Op.SEND_GRADIENT: [Op.BACKWARD]}
        needs[Op.REDUCE] = [Op.BACKWARD]
        if Op.WEIGHT_GRAD in ops:
            needs |= {Op.WEIGHT_GRAD: [Op.BACKWARD], Op.REDUCE: [Op.WEIGHT_GRAD]}
    absent = [Op.RECV_ACTIVATION, Op.SEND_GRADIENT] if chunk == 0 else []
    absent += [Op.SEND_ACTIVATION, Op.RECV_GRADIENT] if chunk == chunks - 1 else []
    return {op: [need for need in earlier if need not in absent] for op, earlier in needs.items() if op not in absent}


def _calls(schedule: Schedule, stage: int, replica: int) -> deque[_Call]:
    """Everything that one rank communicates in a step, in order."""
    pp = len(schedule)
    first = replica * pp
    replicas = tuple(range(stage, REPLICAS * pp, pp))
    # The pairs around this stage, by the stage that sends activations to the other.
    pairs = [tuple(sorted((first + low, first + (low + 1) % pp))) for low in range(pp)]
    calls: deque[_Call] = deque()
    for op, chunk, micro_batch in schedule[stage]:
        if op is Op.FORWARD:
            if micro_batch == 0:
                calls.append((replicas, ("gather", chunk)))
        elif op is Op.REDUCE:
            calls.append((replicas, ("reduce", chunk)))
        elif op is Op.SEND_ACTIVATION or op is Op.RECV_ACTIVATION:
            cut = chunk - (op is Op.RECV_ACTIVATION)
            calls.append((pairs[cut % pp], ("activation", cut, micro_batch)))
        elif op is Op.SEND_GRADIENT or op is Op.RECV_GRADIENT:
            cut = chunk - (op is Op.SEND_GRADIENT)
            calls.append((pairs[cut % pp], ("gradient", cut, micro_batch)))
    calls.append((tuple(range(first, first + pp)), "tied weights"))
    calls.append((tuple(range(REPLICAS * pp)), "gradient norm"))
    return calls


def _check_progress(ranks: list[deque[_Call]]) -> None:
    """Complete calls until none can be. The order does not matter: one that can complete stays so until it does.

    Two ranks that meet but mean different tensors count as stuck, since a real link would match them by order alone.
    """
    moved = list(range(len(ranks)))
    while moved:
        calls = ranks[moved.pop()]
        if not calls:
            continue
        call = calls[0]
        members = call[0]
        for member in members:
            if not ranks[member] or ranks[member][0] != call:
                break
        else:
            for member in members:
                ranks[member].popleft()
            moved += members
    if any(ranks):
        stages = enumerate(ranks[: len(ranks) // REPLICAS])
        raise ScheduleError(
            "deadlock: " + "; ".join(f"stage {stage} waits in {calls[0][1]}" for stage, calls in stages)
        )
