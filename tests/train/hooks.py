"""Changes that a test makes inside the ranks of a run."""

import os
import signal
import time
from collections import deque

import torch
import torch.distributed as dist
import xxhash

from plait.parallel.comm_stream import CommStream
from plait.state.reducer import GradientReducer
from plait.train import loop
from plait.train.core import Core


def train_after(hooks, job):
    for hook in hooks:
        hook()
    loop.train(job)


def around_update(before=None, after=None):
    update = Core.update

    def wrapped(core, *args, **options):
        if before:
            before(core, core.progress.step + 1)
        outcome = update(core, *args, **options)
        if after:
            after(core, core.progress.step + 1)
        return outcome

    Core.update = wrapped


def lazy_collectives():
    """A collective acts only when it is awaited, so whoever forgets to wait reads stale values."""

    def submit(comm_stream, job):
        queue = comm_stream.__dict__.setdefault("queue", deque())
        queue.append(job)

        def wait():
            while job in queue:
                queue.popleft()()

        return wait

    CommStream.submit = submit


def instant_collectives():
    """A collective acts as it is started, so one that starts too early misses gradients."""
    CommStream.submit = lambda comm_stream, job: (job(), lambda: None)[1]


def check_that_copies_are_bit_equal():
    """After each step, compare every row of weights with all other ranks that hold it."""

    def after(core, step):
        digests = {}
        for place in core.buffers.map.placements:
            flat = core.overlap.weights[place.spec.name].value.flatten()
            for tensor, tp_index, where in place.pieces:
                held = flat[where.start - place.flat.start : where.stop - place.flat.start]
                rows = held.view(tensor.local_shape(tp_index)[0], -1).view(torch.uint8).numpy()
                first = tensor.windows[tp_index][0] if tensor.windows else 0
                for number, row in enumerate(rows):
                    key = (tensor.name, first + number) if tensor.dim == 0 else (tensor.name, number, first)
                    digests[repr(key)] = xxhash.xxh3_64_intdigest(row.tobytes())
        compared = 0
        for theirs in core.mesh.control.gather_json(digests):
            common = digests.keys() & theirs.keys()
            assert [key for key in common if digests[key] != theirs[key]] == [], f"step {step}"
            compared += len(common)
        assert compared > len(digests)

    around_update(after=after)


def infinite_gradient(rank, steps):
    expect = GradientReducer.expect

    def poisoned(overlap, *args, **options):
        if dist.get_rank() == rank and overlap.timeline.step in steps:
            overlap.buffers.gradients[0] = float("inf")
        expect(overlap, *args, **options)

    GradientReducer.expect = poisoned


def misbehave(rank, at_step, how, once=None):
    """`once` is a file that keeps it from happening again after a restart."""

    def before(core, step):
        if dist.get_rank() != rank or step != at_step or (once and once.exists()):
            return
        if once:
            once.touch()
        if how == "raise":
            raise RuntimeError("a planted fault")
        if how == "hang":
            time.sleep(600)
        os.kill(os.getpid(), signal.Signals[how])

    around_update(before=before)
