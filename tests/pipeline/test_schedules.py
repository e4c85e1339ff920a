from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.pipeline.schedules import Action, Op, ScheduleError, build_schedule
from plait.pipeline.simulator import Costs, simulate
from tests.pipeline.proof import check
from tests.sweeps import sweep

FAMILIES = ["interleaved", "zero-bubble"]  # "1f1b" is "interleaved" with one chunk per stage.
SHAPES = [(1, 1)] + [(pp, vpp) for pp in range(2, 9) for vpp in range(1, 5)]
RECEIVES = (Op.RECV_ACTIVATION, Op.RECV_GRADIENT)
SENDS = (Op.SEND_ACTIVATION, Op.SEND_GRADIENT)

families, shapes, counts = st.sampled_from(FAMILIES), st.sampled_from(SHAPES), st.integers(1, 32)


def count(schedule, op):
    return sum(action.op is op for actions in schedule for action in actions)


def computation(actions):
    letters = {Op.FORWARD: "F", Op.BACKWARD: "B", Op.WEIGHT_GRAD: "W"}
    return " ".join(f"{letters[op]}{micro_batch}" for op, _, micro_batch in actions if op in letters)


def move(actions, action, before):
    actions.remove(action)
    actions.insert(actions.index(before), action)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("pp", [1, 2, 3, 4, *map(sweep, range(5, 9))])
def test_every_schedule_is_complete_and_free_of_deadlock(name, pp):
    for vpp in range(1, 5 if pp > 1 else 2):
        for micro_batches in range(1, 33):
            schedule = build_schedule(name, pp, vpp, micro_batches)
            check(schedule)
            last = Op.WEIGHT_GRAD if name == "zero-bubble" else Op.BACKWARD
            assert len(schedule) == pp
            assert count(schedule, last) == pp * vpp * micro_batches


@given(families, shapes, counts)
def test_evaluation_runs_forwards_alone_and_keeps_nothing(name, shape, micro_batches):
    pp, vpp = shape
    schedule = build_schedule(name, pp, vpp, micro_batches, forward_only=True)
    check(schedule)
    assert count(schedule, Op.FORWARD) == pp * vpp * micro_batches
    assert {op for actions in schedule for op, _, _ in actions} <= {Op.FORWARD, Op.SEND_ACTIVATION, Op.RECV_ACTIVATION}
    assert simulate(schedule, Costs()).peak_live == [1] * pp


@given(families, shapes, counts)
def test_a_reduction_follows_its_last_gradients_by_the_stages_delay(name, shape, micro_batches):
    schedule = build_schedule(name, *shape, micro_batches)
    check(schedule)
    completing = Op.WEIGHT_GRAD if name == "zero-bubble" else Op.BACKWARD
    for stage, actions in enumerate(schedule):
        steps = [action for action in actions if action.op is completing]
        for reduce in (action for action in actions if action.op is Op.REDUCE):
            due = steps.index(Action(completing, reduce.chunk, micro_batches - 1)) + stage
            step = steps[min(due, len(steps) - 1)]
            start, end = actions.index(step), actions.index(reduce)
            between = [action.op for action in actions[start + 1 : end] if action.op is not Op.REDUCE]
            assert start < end
            assert between == ([Op.SEND_GRADIENT] if completing is Op.BACKWARD and step.chunk else [])


def test_the_orders_are_the_published_ones():
    assert [computation(actions) for actions in build_schedule("1f1b", 3, 1, 4)] == [
        "F0 F1 F2 B0 F3 B1 B2 B3",
        "F0 F1 B0 F2 B1 F3 B2 B3",
        "F0 B0 F1 B1 F2 B2 F3 B3",
    ]
    assert [computation(actions) for actions in build_schedule("zero-bubble", 3, 1, 4)] == [
        "F0 F1 F2 B0 W0 F3 B1 W1 B2 W2 B3 W3",
        "F0 F1 B0 F2 B1 W0 F3 B2 W1 B3 W2 W3",
        "F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3",
    ]


@given(families, shapes, counts, st.sampled_from([(1, 1, 1), (2, 3, 1), (3, 3, 2)]))
def test_bubbles_are_the_textbooks(name, shape, micro_batches, times):
    (pp, vpp), (forward, backward, weight_grad) = shape, times
    if vpp > 1 or name == "zero-bubble":
        micro_batches = max(micro_batches, pp)
    result = simulate(build_schedule(name, pp, vpp, micro_batches), Costs(forward, backward, weight_grad))
    work = micro_batches * vpp * sum(times)
    idle = (pp - 1) * (forward + backward + (-weight_grad if name == "zero-bubble" else weight_grad))
    assert result.step_time == work + idle
    assert result.bubble == pytest.approx(idle / (work + idle))


@given(families, shapes, counts)
def test_memory_and_receive_buffers_do_not_grow_with_the_batch(name, shape, micro_batches):
    pp, vpp = shape
    schedule = build_schedule(name, pp, vpp, micro_batches)
    peaks = simulate(schedule, Costs()).peak_live
    group = -(-micro_batches // max(1, micro_batches // pp))
    if vpp == 1:
        assert peaks == [min(micro_batches, pp - stage * (name != "zero-bubble")) for stage in range(pp)]
    assert max(peaks) <= (vpp - 1) * group + (pp if name == "zero-bubble" else 2 * pp - 1)
    for actions in schedule:
        posted = set()
        for op, chunk, micro_batch in actions:
            if op in RECEIVES:
                posted.add((Op.FORWARD if op is Op.RECV_ACTIVATION else Op.BACKWARD, chunk, micro_batch))
            posted.discard((op, chunk, micro_batch))
            assert len(posted) <= (3 if vpp == 1 else group + 4)


@pytest.mark.parametrize(("pp", "vpp"), [(2, 2), (4, 2), (8, 3)])
def test_interleaving_hides_all_transfers_but_those_that_fill_and_drain_the_pipeline(pp, vpp):
    def exposed(micro_batches):
        schedule = build_schedule("interleaved", pp, vpp, micro_batches)
        return simulate(schedule, Costs(transfer=0.125)).step_time - simulate(schedule, Costs()).step_time

    assert 0 < exposed(2 * pp) == exposed(8 * pp)


@settings(max_examples=30)
@given(families, shapes, counts, st.randoms(use_true_random=True))
def test_the_timeline_respects_every_dependency_whatever_the_costs(name, shape, micro_batches, random):
    pp, vpp = shape
    costs = Costs(*([random.uniform(0.1, 3) for _ in range(pp * vpp)] for _ in range(5)))
    result = simulate(build_schedule(name, pp, vpp, micro_batches), costs)
    intervals = {interval.action: interval for stage in result.timeline for interval in stage}
    for (op, chunk, micro_batch), interval in intervals.items():
        if op in SENDS:
            kind, target = (Op.FORWARD, chunk + 1) if op is Op.SEND_ACTIVATION else (Op.BACKWARD, chunk - 1)
            assert intervals[kind, chunk, micro_batch].end <= interval.start
            assert interval.end - interval.start == pytest.approx(costs.transfer[min(chunk, target)])
            assert interval.end <= intervals[kind, target, micro_batch].start
    assert result.step_time == max(interval.end for interval in intervals.values())


def test_reductions_hide_behind_other_chunks_and_buckets():
    plain, interleaved = build_schedule("1f1b", 2, 1, 4), build_schedule("interleaved", 2, 2, 4)
    assert simulate(plain, Costs(reduce=2)).exposed_reduce == 2
    assert simulate(plain, Costs(reduce=2, buckets=4)).exposed_reduce == 0.5
    assert simulate(plain, Costs(reduce=8, buckets=4)).exposed_reduce == 6.5
    assert simulate(interleaved, Costs(reduce=1)).exposed_reduce == 1


def test_live_micro_batches_are_weighted_by_their_chunks_size():
    assert simulate(build_schedule("interleaved", 2, 2, 1), Costs(size=[1, 10, 100, 1000])).peak_live == [101, 1010]
    with pytest.raises(ValueError, match="3 costs were given for 2 chunks"):
        simulate(build_schedule("1f1b", 2, 1, 1), Costs(size=[1, 2, 3]))


@pytest.mark.parametrize("sizes", [(1, 2, 4), (0, 1, 4), (2, 0, 4), (2, 1, 0)])
def test_an_impossible_schedule_is_refused(sizes):
    with pytest.raises(ValueError, match="there is no schedule"):
        build_schedule("1f1b", *sizes)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_proof_notices_any_action_dropped_doubled_or_on_the_wrong_stage(name):
    first, second = build_schedule(name, 2, 2, 3)
    for index, action in enumerate(first):
        without = first[:index] + first[index + 1 :]
        for broken in ([without, second], [first[: index + 1] + first[index:], second], [without, [*second, action]]):
            with pytest.raises(ScheduleError):
                check(broken)


@pytest.mark.parametrize(
    ("action", "before"),
    [
        (Action(Op.REDUCE, 1), Action(Op.WEIGHT_GRAD, 1, 2)),
        (Action(Op.WEIGHT_GRAD, 1, 0), Action(Op.BACKWARD, 1, 0)),
        (Action(Op.SEND_GRADIENT, 1, 0), Action(Op.BACKWARD, 1, 0)),
        (Action(Op.FORWARD, 1, 0), Action(Op.RECV_ACTIVATION, 1, 0)),
    ],
)
def test_the_proof_notices_an_action_that_comes_too_early(action, before):
    schedule = build_schedule("zero-bubble", 2, 1, 3)
    move(schedule[1], action, before)
    with pytest.raises(ScheduleError, match="comes before"):
        check(schedule)


@pytest.mark.parametrize("vpp", [1, 2])
def test_the_proof_notices_any_two_transfers_swapped_on_one_side(vpp):
    """With two chunks a stage, that includes an activation taken for a gradient."""
    first, second = build_schedule("interleaved", 2, vpp, 4)
    transfers = [action for action in first if action.op in SENDS + RECEIVES]
    messages = []
    for earlier, later in pairwise(transfers):
        if later.op in RECEIVES and later[:2] != earlier[:2]:
            broken = list(first)
            move(broken, later, earlier)
            with pytest.raises(ScheduleError) as error:
                check([broken, second])
            messages.append(str(error.value))
    assert messages
    assert all(message.startswith("deadlock: stage 0 waits in") for message in messages)


def test_a_cycle_of_dependencies_is_a_deadlock_to_both_proof_and_simulation():
    schedule = build_schedule("1f1b", 2, 1, 2)
    move(schedule[0], Action(Op.RECV_GRADIENT, 0, 0), Action(Op.SEND_ACTIVATION, 0, 0))
    move(schedule[0], Action(Op.BACKWARD, 0, 0), Action(Op.SEND_ACTIVATION, 0, 0))
    with pytest.raises(ScheduleError, match="deadlock"):
        check(schedule)
    with pytest.raises(ScheduleError, match="deadlock"):
        simulate(schedule, Costs())
