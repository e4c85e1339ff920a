"""Finds NCCL calls that can never end, as soon as the last rank makes its own.

A call is a set of messages, each on a channel that carries them in order. NCCL may hold up a rank's whole card until
the other end of each message has been called too, so here every call does. Before it blocks, a rank publishes what
it has called so far. A cycle of ranks that each wait for a message which the next has yet to call is a deadlock.
"""

import json
import os
import threading
import uuid
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

import torch.distributed as dist

from tests.simulated_gpu.findings import call_site, describe, fail, folder


class Message(NamedTuple):
    channel: str
    peer: int  # Its rank in the whole job.
    signature: str  # Both ends must give the same.


class Board:
    """This rank's calls, and a view of the other ranks'."""

    def __init__(self):
        job = dist.distributed_c10d._get_default_store().compare_set("simulated-gpu/job", "", uuid.uuid4().hex)
        self._folder, self._rank, self._counts = folder() / job.decode(), dist.get_rank(), Counter()
        self._folder.mkdir(exist_ok=True)

    @contextmanager
    def blocking(self, name, messages):
        numbered = []
        for message in messages:
            self._counts[message.channel] += 1
            numbered.append([self._counts[message.channel], *message])
        mine = {"call": f"{name} ({describe(call_site(depth=3))})", "messages": numbered, "counts": dict(self._counts)}
        draft = self._folder / f"{self._rank}.{threading.get_ident()}"
        draft.write_text(json.dumps(mine))
        os.replace(draft, self._folder / str(self._rank))
        self._check_signatures(mine)
        self._look_for_cycle([(self._rank, mine)], set())
        yield
        self.withdraw()

    def withdraw(self):
        (self._folder / str(self._rank)).unlink(missing_ok=True)

    def _read(self, rank):
        """None unless that rank is blocked."""
        try:
            return json.loads((self._folder / str(rank)).read_text())
        except FileNotFoundError:
            return None

    def _check_signatures(self, mine):
        signatures = {(number, channel): signature for number, channel, _, signature in mine["messages"]}
        for peer in {peer for _, _, peer, _ in mine["messages"]}:
            theirs = self._read(peer)
            for number, channel, _, signature in theirs["messages"] if theirs else ():
                if (ours := signatures.get((number, channel), signature)) != signature:
                    fail(f"NCCL deadlock: rank {self._rank} calls {ours}, rank {peer} {signature} in {theirs['call']}")

    def _look_for_cycle(self, path, visited):
        messages = path[-1][1]["messages"]
        for peer in {peer for _, _, peer, _ in messages} - visited:
            theirs = path[0][1] if peer == self._rank else self._read(peer)
            awaited = ((number, channel) for number, channel, other, _ in messages if other == peer)
            if theirs and any(theirs["counts"].get(channel, 0) < number for number, channel in awaited):
                if peer == self._rank:
                    fail("NCCL deadlock: " + "; ".join(f"rank {rank} waits in {it['call']}" for rank, it in path))
                visited.add(peer)
                self._look_for_cycle([*path, (peer, theirs)], visited)
