"""Converting batches in other processes, since Python parses and renders on only one core of each.

They are plain subprocesses. A fork is not safe beside threads or CUDA, spawning would run the caller's script again,
and multiprocessing's one fork server is the launcher's.
"""

import json
import marshal
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

from plait.data.corpus import TokenizedBatch
from plait.data.rows import RowError
from plait.data.tokenizing.convert import Convert, Converter
from plait.errors import PlaitError


@contextmanager
def in_workers(converter: Converter, count: int, cores_each: int) -> Iterator[Convert]:
    """A function that does what `converter` does, for as many threads at once as there are processes."""
    idle: SimpleQueue[Connection] = SimpleQueue()
    with ExitStack() as started:
        for _ in range(count):
            idle.put(_start(converter, cores_each, started))
        yield partial(_convert, converter, idle)


def _start(converter: Converter, cores: int, started: ExitStack) -> Connection:
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "RAYON_NUM_THREADS": str(cores),
        "OPENBLAS_NUM_THREADS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    ours, theirs = Pipe()
    started.enter_context(ours)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), json.dumps(converter.arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C is for the caller alone.
        )
    started.callback(process.wait)
    started.callback(process.kill)
    return ours


def _convert(converter: Converter, idle: SimpleQueue[Connection], rows: list[Any]) -> TokenizedBatch:
    try:
        request = marshal.dumps(rows)
    except ValueError:  # A table may hold values, such as dates, that `marshal` cannot send.
        return converter(rows)
    pipe = idle.get()
    try:
        pipe.send_bytes(request)
        reply = marshal.loads(pipe.recv_bytes())
    except (EOFError, OSError):
        raise PlaitError(
            "a process that was tokenizing the data has died; if the machine ran out of memory, "
            "give the command fewer cores with `taskset`"
        ) from None
    finally:
        idle.put(pipe)
    # If the worker met a fault, converting the batch again here raises it.
    return converter(rows) if reply is None else TokenizedBatch(*reply)


def _serve(pipe: Connection, converter: Converter) -> None:
    """A worker's loop, which ends when the caller closes the pipe or dies."""
    # Tokenizers need no torch, which would be most of this process's memory and of its start.
    sys.modules["torch"] = None  # type: ignore[assignment]
    with suppress(EOFError, OSError):
        while True:
            rows = marshal.loads(pipe.recv_bytes())
            try:
                reply: Any = tuple(converter(rows))
            except (RowError, PlaitError):
                reply = None
            pipe.send_bytes(marshal.dumps(reply))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), Converter(*json.loads(sys.argv[2])))
