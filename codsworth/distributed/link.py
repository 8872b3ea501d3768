"""The connection between rank 0 and one other rank, which carries first the rendezvous and then the heartbeats."""

import json
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

Message = dict[str, Any]  # a JSON object
SEND_SECONDS = 10


class Link:
    """JSON messages, one a line, over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._buffer = connection, b""
        connection.settimeout(SEND_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Mapping[str, object]) -> None:
        self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Message]:
        """The messages that the next bytes complete, which may be none."""
        if not (data := self.socket.recv(1 << 16)):
            raise ConnectionError("closed")
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def next(self, timeout: float, while_waiting: Callable[[], None]) -> Message:
        """Exactly one message, leaving any later ones in the socket."""
        self.socket.settimeout(0.1)
        line, deadline = b"", time.monotonic() + timeout
        while not line.endswith(b"\n"):
            if time.monotonic() > deadline:
                raise TimeoutError
            while_waiting()
            with suppress(TimeoutError):
                if not (ahead := self.socket.recv(1 << 16, socket.MSG_PEEK)):
                    raise ConnectionError("closed")
                line += self.socket.recv(ahead.find(b"\n") + 1 or len(ahead))
        self.socket.settimeout(SEND_SECONDS)
        return json.loads(line)
