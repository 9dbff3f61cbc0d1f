"""The other nodes, as one node's launcher sees them. A single node has the same steps, and nobody to wait for."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

import psutil

from toolkit.console import say
from toolkit.launch.failure import Failure
from toolkit.launch.layout import Address, Layout
from toolkit.launch.nodes.hub import Hub
from toolkit.launch.nodes.wire import Message, Node, hang_up, keep_alive, lost, receive, send

_RETRY_SECONDS = 0.25
_CONNECT_SECONDS = 5.0


@dataclass(frozen=True)
class Meeting:
    """Where the workers find each other."""

    rendezvous: Address
    interface: str | None = None
    """The network interface that leads to the other nodes."""


class Alone:
    is_alarmed = False

    def __init__(self, workers_port: int) -> None:
        self.meeting: Meeting | None = Meeting(Address("127.0.0.1", workers_port))
        self._failure: Failure | None = None

    def say_ready(self) -> None:
        pass

    def raise_alarm(self) -> None:
        pass

    def report(self, failure: Failure | None) -> None:
        self._failure = failure

    def has_verdict(self) -> bool:
        return True

    def verdict(self) -> Failure | None:
        return self._failure


class Together:
    def __init__(self, address: Address, node: Node, timeout: float) -> None:
        self.meeting: Meeting | None = None
        """Set once every node is ready."""
        self.is_alarmed = False
        self._address = address
        self._node = node
        self._timeout = timeout
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._unsent = [Message(kind="hello", node=node)]
        self._verdict: Message | None = None
        self._failure: Failure | None = None
        threading.Thread(target=self._attend, name="peers", daemon=True).start()

    def say_ready(self) -> None:
        say(f"Node {self._node.rank} of {self._node.nodes} is ready, and meets the others at {self._address}.")
        self._send(Message(kind="ready"))

    def raise_alarm(self) -> None:
        self._send(Message(kind="alarm"))

    def report(self, failure: Failure | None) -> None:
        self._failure = failure
        self._send(Message(kind="end", failure=failure))
        if self._connection is None:
            self._conclude(failure)

    def has_verdict(self) -> bool:
        return self._verdict is not None

    def verdict(self) -> Failure | None:
        """The first cause among all nodes."""
        return (self._verdict and self._verdict.failure) or self._failure

    def close(self) -> None:
        self._conclude(None)
        if self._connection is not None:
            hang_up(self._connection)

    def _send(self, message: Message) -> None:
        with self._lock:
            if self._connection is None:
                self._unsent.append(message)
            else:
                send(self._connection, message)

    def _conclude(self, failure: Failure | None) -> None:
        self._verdict = self._verdict or Message(kind="end", failure=failure)
        self.is_alarmed |= failure is not None

    def _attend(self) -> None:
        if (connection := self._connect()) is None:
            return
        with self._lock:
            for message in self._unsent:
                send(connection, message)
            self._connection = connection
        for message in receive(connection):
            if message.kind == "start":
                own_ip = connection.getsockname()[0] if self._node.rank else message.main_ip
                self.meeting = Meeting(Address(self._address.host, message.port), _interface_with(own_ip))
            elif message.kind == "alarm":
                self.is_alarmed = True
            elif message.kind == "end":
                self._conclude(message.failure)
        is_own_cause = self._failure is not None and not self._failure.is_echo
        self._conclude(self._failure if is_own_cause else lost(f"node 0 ({self._address})"))

    def _connect(self) -> socket.socket | None:
        deadline = time.monotonic() + self._timeout
        while self._verdict is None:
            try:
                connection = socket.create_connection((self._address.host, self._address.port), _CONNECT_SECONDS)
                # While nobody listens on a local port, TCP may give a caller that very port and connect it to itself.
                if connection.getsockname() == connection.getpeername():
                    connection.close()
                    continue
                keep_alive(connection)
                return connection
            except OSError as error:
                self._consider_giving_up(error, is_late=time.monotonic() > deadline)
            time.sleep(_RETRY_SECONDS)
        return None

    def _consider_giving_up(self, error: OSError, *, is_late: bool) -> None:
        reason = error.strerror or str(error)
        if self._node.rank == 0:
            cause = f"Node 0 cannot reach itself at {self._address}: {reason}."
            self._conclude(Failure.saying("--main-address", cause, "Give an address of node 0.", is_input=True))
        elif is_late:
            cause = f"After {self._timeout:g} s, node 0 had not arrived at {self._address}: {reason}."
            remedy = "Start the same command there, check --main-address and the firewall, or allow more time."
            self._conclude(Failure.saying("training.ddp_timeout", cause, remedy))


Peers = Alone | Together


@contextmanager
def meet(layout: Layout, timeout: float) -> Iterator[Peers]:
    with ExitStack() as stack:
        if layout.main_address is None:
            yield Alone(stack.enter_context(reserved_port()))
            return
        node = Node(
            rank=layout.node_rank,
            host=socket.gethostname(),
            nodes=layout.nodes,
            processes=layout.processes,
            launch_id=layout.launch_id,
        )
        if node.rank == 0:
            stack.enter_context(closing(Hub(layout.main_address, node, stack.enter_context(reserved_port()), timeout)))
        yield stack.enter_context(closing(Together(layout.main_address, node, timeout)))


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that stays ours. The kernel hands a bound port to nobody else, yet lets torch listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def _interface_with(ip: str) -> str | None:
    ip = ip.removeprefix("::ffff:")
    with suppress(OSError):
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == ip for address in addresses):
                return name
    return None
