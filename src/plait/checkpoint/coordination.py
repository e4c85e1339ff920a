"""Acting as one. A rank whose disk fails must still meet the others, or they would wait for it for ever."""

import secrets
from collections.abc import Callable
from typing import Any

import torch

from plait.errors import Damage, PlaitError, StoreError
from plait.parallel.group import Group
from plait.storage.store import Store

CLAIM = ".plait-claim-"
# Where ranks fail in different ways, the earliest of these stands: damage is believed only if all could look.
_KINDS = (PlaitError, StoreError, Damage)


def all_or_fail(peers: Group, act: Callable[[], Any]) -> list[Any]:
    """Run `act` on every rank, and return all their JSON results, or raise the same error on all."""
    try:
        outcome = [None, act()]
    except (OSError, PlaitError) as error:
        kind = StoreError if isinstance(error, OSError) else type(error)
        outcome = [_KINDS.index(kind) if kind in _KINDS else 0, str(error)]
    outcomes = peers.gather_json(outcome)
    if failures := [(kind, message) for kind, message in outcomes if kind is not None]:
        number, message = min(failures, key=lambda failure: failure[0])
        raise _KINDS[number](message)
    return [result for _, result in outcomes]


def elect_leader(store: Store, peers: Group) -> bool:
    """Choose one rank on each disk to make, rename and remove its folders, and say whether this is one.

    Host names cannot tell who shares a disk, but a race to make one new folder can.
    """
    if store.is_remote or peers.size == 1:
        return peers.index == 0
    claim = CLAIM + peers.gather_json(secrets.token_hex(8))[0]
    won: bool = all_or_fail(peers, lambda: store.make_folder(claim))[peers.index]
    all_or_fail(peers, lambda: store.remove_folder(claim) if won else None)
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
