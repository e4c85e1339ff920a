"""Collectives for file work. A rank whose disk fails must still reach them, or the others would wait for ever."""

import secrets
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from plait.errors import Damage, PlaitError, StoreError
from plait.parallel.group import Group
from plait.storage.store import Store

ELECTION_PREFIX = ".plait-claim-"  # Of the folder that ranks race to make.
# If ranks fail in different ways, the first of these wins: a checkpoint counts as damaged only if all could read it.
_KINDS = (PlaitError, StoreError, Damage)

T = TypeVar("T")


def all_or_fail(peers: Group, act: Callable[[], Any], *, only: bool = True) -> list[Any]:
    """Run `act` on the ranks where `only` is true. All get every rank's JSON result, or all raise the same error."""
    try:
        outcome = [None, act() if only else None]
    except (OSError, PlaitError) as error:
        kind = StoreError if isinstance(error, OSError) else type(error)
        outcome = [_KINDS.index(kind) if kind in _KINDS else 0, str(error)]
    outcomes = peers.gather_json(outcome)
    if failures := [(kind, message) for kind, message in outcomes if kind is not None]:
        number, message = min(failures, key=lambda failure: failure[0])
        raise _KINDS[number](message)
    return [result for _, result in outcomes]


def joined_or_fail(peers: Group, act: Callable[[], Iterable[T]], *, only: bool = True) -> list[T]:
    """Like `all_or_fail`, with the ranks' results joined into one list."""
    return [item for items in all_or_fail(peers, lambda: list(act()), only=only) for item in items or ()]


def own_or_fail(peers: Group, act: Callable[[], T]) -> T:
    """Like `all_or_fail`, but each rank keeps its own result, which need not be JSON."""
    results: list[T] = []
    all_or_fail(peers, lambda: results.append(act()))
    return results[0]


def elect_leader(store: Store, peers: Group) -> bool:
    """Choose one rank on each disk to make, rename and remove its folders, and say whether this is one.

    Host names cannot tell who shares a disk, but a race to make one new folder can.
    """
    if store.is_remote or peers.size == 1:
        return peers.index == 0
    name = ELECTION_PREFIX + peers.gather_json(secrets.token_hex(8))[0]
    won = own_or_fail(peers, lambda: store.make_folder(name))
    all_or_fail(peers, lambda: store.remove_folder(name), only=won)
    return won


def broadcast(peers: Group, data: bytes, source: int) -> bytes:
    """The bytes of the rank `source`, sent only to those whose own are empty."""
    sizes = peers.gather_json(len(data))
    if peers.index == source and data:
        outgoing = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        peers.exchange(((peer, outgoing) for peer, size in enumerate(sizes) if not size), ())
    elif not data and sizes[source]:
        incoming = torch.empty(sizes[source], dtype=torch.uint8)
        peers.exchange((), [(source, incoming)])
        return incoming.numpy().tobytes()
    return data
