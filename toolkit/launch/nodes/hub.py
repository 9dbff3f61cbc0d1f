"""Node 0's side of the roll call. It runs in threads, and node 0's own launcher joins it like any other."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from toolkit.errors import InputError
from toolkit.launch.failure import Failure, first_cause
from toolkit.launch.layout import Address
from toolkit.launch.nodes.wire import Message, Node, hang_up, keep_alive, lost, receive, send

_LAST_WORDS_SECONDS = 35.0


@dataclass
class _Seat:
    node: Node
    connection: socket.socket
    is_ready: bool = False
    has_ended: bool = False
    failure: Failure | None = None


class Hub:
    def __init__(self, address: Address, main: Node, workers_port: int, timeout: float) -> None:
        self._listener = _listen(address)
        self._address = address
        self._main = main
        self._workers_port = workers_port
        self._timeout = timeout
        self._lock = threading.RLock()
        self._seats: dict[int, _Seat] = {}
        self._alarmed: list[_Seat] = []
        self._verdict: Message | None = None
        self._timers: list[threading.Timer] = []
        self._after(timeout, self._call_roll)
        threading.Thread(target=self._accept, name="hub", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._conclude()
            for timer in self._timers:
                timer.cancel()
        hang_up(self._listener)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), action)
        timer.daemon = True
        timer.start()
        self._timers.append(timer)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), name="hub-seat", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            keep_alive(connection)
            messages = receive(connection)
            hello = next(messages, None)
            if hello is None or hello.node is None or not self._admit(seat := _Seat(hello.node, connection)):
                return
            for message in messages:
                self._hear(seat, message)
            if not seat.has_ended:
                self._end(seat, lost(str(seat.node)))

    def _admit(self, seat: _Seat) -> bool:
        if seat.node.launch_id != self._main.launch_id:
            failure = Failure.saying(str(self._address), "Another job meets here.", "Give each run a port of its own.")
            send(seat.connection, Message(kind="end", failure=failure))
            return False
        with self._lock:
            objection = self._objection(seat.node)
            if objection is None and self._verdict is None:
                self._seats[seat.node.rank] = seat
                if self._alarmed:
                    send(seat.connection, Message(kind="alarm"))
                return True
            send(seat.connection, Message(kind="end", failure=objection) if self._verdict is None else self._verdict)
            # A run that has all its nodes is not disturbed by one too many.
            if len(self._seats) < self._main.nodes:
                self._conclude(objection)
            return False

    def _objection(self, node: Node) -> Failure | None:
        for flag, ours, theirs in (
            ("--nodes", self._main.nodes, node.nodes),
            ("--processes", self._main.processes, node.processes),
        ):
            if ours != theirs:
                cause = f"It is {ours} on {self._main} and {theirs} on {node}."
                return Failure.saying(flag, cause, "Give every node the same value.", is_input=True)
        if node.rank in self._seats:
            cause = (
                f"Two nodes were started as node {node.rank}, on {self._seats[node.rank].node.host} and {node.host}."
            )
            remedy = "Give each node a number of its own, and each run a port of its own."
            return Failure.saying("--node-rank", cause, remedy, is_input=True)
        return None

    def _hear(self, seat: _Seat, message: Message) -> None:
        with self._lock:
            if message.kind == "ready":
                seat.is_ready = True
                if sum(each.is_ready for each in self._seats.values()) == self._main.nodes and not self._alarmed:
                    main_ip = self._seats[self._main.nodes - 1].connection.getsockname()[0]
                    self._tell_all(Message(kind="start", port=self._workers_port, main_ip=main_ip))
            elif message.kind == "alarm":
                self._alarm(seat)
            elif message.kind == "end":
                self._end(seat, message.failure and message.failure.on(str(seat.node)))

    def _alarm(self, seat: _Seat) -> None:
        if not self._alarmed:
            self._tell_all(Message(kind="alarm"))
            self._after(_LAST_WORDS_SECONDS, self._conclude)
        if seat not in self._alarmed:
            self._alarmed.append(seat)

    def _end(self, seat: _Seat, failure: Failure | None) -> None:
        with self._lock:
            seat.has_ended, seat.failure = True, failure
            if failure is not None:
                self._alarm(seat)
            if all(each.has_ended for each in self._seats.values()):
                self._conclude()

    def _call_roll(self) -> None:
        with self._lock:
            if absent := [str(rank) for rank in range(self._main.nodes) if rank not in self._seats]:
                who = f"node{'s' * (len(absent) > 1)} {', '.join(absent)}"
                remedy = f"Start the same command there, check that it can reach {self._address}, or allow more time."
                cause = f"After {self._timeout:g} s, {who} had not arrived."
                self._conclude(Failure.saying("training.ddp_timeout", cause, remedy))

    def _conclude(self, failure: Failure | None = None) -> None:
        with self._lock:
            if self._verdict is None:
                failure = failure or first_cause(seat.failure for seat in self._alarmed if seat.failure)
                unheard = [seat for seat in (*self._alarmed, *self._seats.values()) if not seat.has_ended]
                self._verdict = Message(
                    kind="end", failure=failure or (lost(str(unheard[0].node)) if unheard else None)
                )
                self._tell_all(self._verdict)

    def _tell_all(self, message: Message) -> None:
        for seat in self._seats.values():
            send(seat.connection, message)


def _listen(address: Address) -> socket.socket:
    try:
        if socket.has_dualstack_ipv6():
            return socket.create_server(("", address.port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("", address.port))
    except OSError as error:
        raise InputError(
            "--main-address",
            f"Port {address.port} cannot be opened on this machine: {os.strerror(error.errno or 0)}.",
            "Choose another port, and check that only one node has --node-rank 0.",
        ) from error
