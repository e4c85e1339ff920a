"""Orders of calls that gloo would finish and NCCL might not."""

import pytest
import torch
import torch.distributed as dist

from plait.errors import ProcessFailed
from plait.launch.rendezvous import claim_device
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.usefixtures("simulated_gpu", "quick_start")


def start(groups):
    values = torch.full((4,), dist.get_rank() + 1.0, device=claim_device("cuda"))
    made = [dist.new_group(backend="nccl") for _ in range(groups)]
    for group in made:
        dist.all_reduce(torch.zeros_like(values), group=group)
    return values, *made


def two_groups_in_opposite_orders():
    values, *groups = start(groups=2)
    for group in reversed(groups) if dist.get_rank() else groups:
        dist.all_reduce(values.clone(), group=group, async_op=True)


def a_ring_in_which_all_send_first():
    values, group = start(groups=1)
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.isend(values, (rank + 1) % size, group=group)
    dist.irecv(torch.empty_like(values), (rank - 1) % size, group=group)


def different_sizes():
    values, group = start(groups=1)
    dist.all_reduce(values[dist.get_rank() :], group=group)


def a_result_that_is_not_awaited():
    values, group = start(groups=1)
    dist.all_reduce(values, group=group, async_op=True)
    values.sum()


@pytest.mark.parametrize(
    ("calls", "ranks", "finding"),
    [
        (two_groups_in_opposite_orders, 2, "NCCL deadlock"),
        (a_ring_in_which_all_send_first, 3, "NCCL deadlock"),
        (different_sizes, 2, "NCCL deadlock"),
        (a_result_that_is_not_awaited, 2, "missing wait"),
    ],
)
def test_a_fault_is_named_and_does_not_hang(simulated_gpu, calls, ranks, finding):
    with pytest.raises(ProcessFailed, match=finding):
        run_on_ranks(calls, ranks, deadline=120)
    assert all(finding in fault for fault in simulated_gpu.take_faults())


def a_ring_in_one_batch():
    values, group = start(groups=1)
    rank, size, received = dist.get_rank(), dist.get_world_size(), torch.empty_like(values)
    batch = [(dist.isend, values, (rank + 1) % size), (dist.irecv, received, (rank - 1) % size)]
    for work in dist.batch_isend_irecv([dist.P2POp(*transfer, group) for transfer in batch]):
        work.wait()
    dist.all_reduce(values, group=group, async_op=True).wait()
    return [received[0].item(), values[0].item()]


def test_the_mended_calls_give_their_results():
    assert run_on_ranks(a_ring_in_one_batch, 3, deadline=120) == [[3, 6], [1, 6], [2, 6]]
