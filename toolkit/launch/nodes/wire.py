"""What launchers tell each other: lines of JSON over TCP."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from toolkit.launch.failure import CONTINUE, Failure

_LONGEST_LINE = 2**22
# A machine that loses power closes no connection. With these it is missed after half a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}


class Node(BaseModel):
    rank: int
    host: str
    nodes: int
    processes: int
    launch_id: str = ""

    def __str__(self) -> str:
        return f"node {self.rank} ({self.host})"


class Message(BaseModel):
    """A node says `hello`, `ready`, perhaps `alarm`, and `end`. The hub answers `start`, perhaps `alarm`, and `end`."""

    kind: Literal["hello", "ready", "start", "alarm", "end"]
    node: Node | None = None
    port: int = 0
    """With `start`: where the workers meet, on node 0."""
    main_ip: str = ""
    """With `start`: the address by which the others reached node 0."""
    failure: Failure | None = None


def lost(node: str) -> Failure:
    return Failure.saying(
        node, "Its launcher was killed, or can no longer be reached.", f"See that node's output. {CONTINUE}"
    )


def keep_alive(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def send(connection: socket.socket, message: Message) -> None:
    """A broken connection is for its reader to notice."""
    with suppress(OSError):
        connection.sendall(message.model_dump_json().encode() + b"\n")


def receive(connection: socket.socket) -> Iterator[Message]:
    """Ends with the connection, or at the first line that no launcher would send."""
    with suppress(OSError, ValidationError), connection.makefile("rb") as lines:
        while line := lines.readline(_LONGEST_LINE):
            yield Message.model_validate_json(line)


def hang_up(connection: socket.socket) -> None:
    """Unlike `close` alone, this wakes a thread that waits on the socket."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
