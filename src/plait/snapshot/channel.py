"""Lines of JSON over a local socket."""

import contextlib
import json
import select
import socket
import threading
from typing import Any

Message = dict[str, Any]


class Channel:
    """Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # A user's script may have set a default timeout.
        self._socket = connection
        self._sending = threading.Lock()
        self._received = bytearray()

    def send(self, kind: str, **fields: Any) -> None:
        """A message to a process that has ended is dropped: its end shows in `receive`."""
        line = json.dumps({"kind": kind, **fields}).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(line, getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self, seconds: float) -> Message | None:
        """The next message, or None after that much silence. Raises EOFError once the other side has hung up."""
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while (end := self._received.find(b"\n")) < 0:
            if not readable.poll(seconds * 1000):
                return None
            try:
                data = self._socket.recv(1 << 20)
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            self._received += data
        message: Message = json.loads(self._received[:end])
        del self._received[: end + 1]
        return message

    def hang_up(self) -> None:
        """Send no more. Unlike closing, this reaches the other side even if a forked process shares the socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.hang_up()
        self._socket.close()
