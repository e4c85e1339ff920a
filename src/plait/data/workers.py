"""Converting batches in other processes, since Python parses and renders on only one core of each.

They are plain subprocesses. A fork is not safe beside threads or CUDA, spawning would run the caller's script again,
and multiprocessing's one fork server is the launcher's.
"""

import marshal
import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, Self

from plait.data.convert import BatchError, Converted, Converter
from plait.data.corpus import Block
from plait.errors import PlaitError


class Workers(ExitStack):
    """Does what `converter` does, for as many threads at once as there are processes."""

    def __init__(self, converter: Converter, count: int, cores_each: int) -> None:
        super().__init__()
        self._converter, self._count = converter, count
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "RAYON_NUM_THREADS": str(cores_each),
            "OPENBLAS_NUM_THREADS": "1",
            "TRANSFORMERS_VERBOSITY": "error",
        }

    def __enter__(self) -> Self:
        with ExitStack() as started:
            for _ in range(self._count):
                self._idle.put(self._start(started))
            self.push(started.pop_all())
        return self

    def __call__(self, rows: list[Any]) -> Converted:
        try:
            request = marshal.dumps((self._converter.arguments, rows))
        except ValueError:  # A table may hold values, such as dates, that cannot travel.
            return self._converter(rows)
        pipe = self._idle.get()
        try:
            pipe.send_bytes(request)
            reply = marshal.loads(pipe.recv_bytes())
        except (EOFError, OSError):
            raise PlaitError(
                "a process that was tokenizing the data has died; if the machine ran out of memory, "
                "give the command fewer cores with `taskset`"
            ) from None
        finally:
            self._idle.put(pipe)
        # A batch with a fault is converted again here, which raises it.
        return self._converter(rows) if reply is None else Converted(Block(*reply[0]), reply[1])

    def _start(self, started: ExitStack) -> Connection:
        ours, theirs = Pipe()
        started.enter_context(ours)
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for the caller alone.
            )
        started.callback(process.wait)
        started.callback(process.kill)
        return ours


def _serve(pipe: Connection) -> None:
    """Until the caller closes the pipe, or dies."""
    # Tokenizers need no torch, which would be most of this process's memory and of its start.
    sys.modules["torch"] = None  # type: ignore[assignment]
    converter: Converter | None = None
    with suppress(EOFError, OSError):
        while True:
            arguments, rows = marshal.loads(pipe.recv_bytes())
            converter = converter or Converter(*arguments)
            reply: Any = None
            with suppress(BatchError, PlaitError):
                block, empty = converter(rows)
                reply = tuple(block), empty
            pipe.send_bytes(marshal.dumps(reply))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
