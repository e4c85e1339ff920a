"""The self-check of NCCL: on each communicator, the collectives that a step uses it for."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait

import torch
from torch import Tensor

from plait.device.comparison import Comparison
from plait.device.self_check import Check, Result, failure, judge
from plait.host.waiting import in_daemon_thread
from plait.parallel.group import Group
from plait.parallel.mesh import Mesh

NCCL = "nccl"
_ELEMENTS = 1 << 18  # Enough for NCCL to take the protocols of large messages.
_PERIOD = 251
_LONGEST_WAIT = 300.0  # Seconds. Thousands of ranks set their communicators up in less.


def check_collectives(mesh: Mesh) -> Result:
    """A collective. Its result is never cached, as it depends on the network and on the other ranks.

    A faulty link between GPUs often shows as a hang, so the trial runs on a thread that can be abandoned.
    """
    cost = "tensors travel through host memory and gloo, many times more slowly (NCCL_DEBUG=INFO may show the cause)"
    check, patience = Check(NCCL, "", cost, lambda: _trial(mesh)), min(mesh.timeout / 2, _LONGEST_WAIT)
    outcome = in_daemon_thread("plait-nccl-check", lambda: _run(check, mesh.device))
    deadline = time.monotonic() + patience
    while True:
        result = outcome.result() if wait([outcome], 0.2).done else None
        if result is None and time.monotonic() > deadline:
            result = Result(path=NCCL, cost=cost, problem=f"did not finish in {patience:g} s")
        # A rank that has failed leaves the others stuck in a collective, so all keep polling over gloo.
        states = mesh.control.gather_json(result and result.passed)
        if False in states or all(states):
            return result or Result(path=NCCL, cost=cost, is_offered=False)


def _run(check: Check, device: torch.device) -> Result:
    try:
        torch.cuda.set_device(device)  # A new thread would make itself a context on GPU 0.
        with torch.cuda.stream(torch.cuda.Stream(device)):  # A stuck collective must not hold up the run's stream.
            return judge(check)
    except Exception as error:
        return failure(check, error)


def _trial(mesh: Mesh) -> Iterator[Comparison]:
    trials: list[tuple[Group, Callable[[Group, torch.device], Iterator[tuple[Tensor, Tensor]]]]] = [
        (mesh.world, _all_reduce),  # First: NCCL sets a group up in its first call, which must involve every member.
        (mesh.world, _exchange),
        *((dp, _all_reduce) for dp in dict.fromkeys(dp for _, dp in mesh.reducers.values())),
        *((shard, _scatter_and_gather) for shard in dict.fromkeys(shard for shard, _ in mesh.reducers.values())),
        (mesh.tp, _scatter_and_gather),
        (mesh.sep, _all_to_all),
        (mesh.ep, _all_to_all),
        (mesh.pp, lambda group, device: _send_along(group, device, min(mesh.layout.chunks - 1, group.size))),
    ]
    for group, trial in trials:
        if group.size > 1:
            yield from (Comparison(got, expected, 1e-9) for got, expected in trial(group, mesh.device))


def _all_reduce(group: Group, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    yield group.all_reduce(_values(device, group.index)), _values(device, *range(group.size))


def _scatter_and_gather(group: Group, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    size = _ELEMENTS - _ELEMENTS % group.size
    whole = _values(device, group.index)[:size]
    group.reduce_scatter(whole)
    yield group.all_gather(whole), _values(device, *range(group.size))[:size]


def _all_to_all(group: Group, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    sizes = [_ELEMENTS // group.size] * group.size
    sent = [_values(device, peer)[: sum(sizes)] for peer in range(group.size)]
    yield group.all_to_all(sent[group.index], sizes, sizes), torch.cat([group.cut(values) for values in sent])


def _exchange(group: Group, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    after, before = (group.index + 1) % group.size, (group.index - 1) % group.size
    received = torch.zeros(_ELEMENTS, device=device)
    group.exchange([(after, _values(device, group.index))], [(before, received)])
    yield received, _values(device, before)


def _send_along(group: Group, device: torch.device, links: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each pair of neighbouring stages has a communicator of its own."""
    for first in range(links):
        second = (first + 1) % group.size
        for sender, receiver in ((first, second), (second, first)):
            if group.index == sender:
                group.send(_values(device, sender), receiver).wait()
            elif group.index == receiver:
                received = torch.zeros(_ELEMENTS, device=device)
                group.receive(received, sender).wait()
                yield received, _values(device, sender)


def _values(device: torch.device, *members: int) -> Tensor:
    """The sum of what these members contribute: small whole numbers, which add up exactly."""
    period = ((torch.arange(_PERIOD) + 37 * torch.tensor(members)[:, None]) % _PERIOD).sum(0)
    return period.to(device, torch.float32).repeat(-(-_ELEMENTS // _PERIOD))[:_ELEMENTS]
