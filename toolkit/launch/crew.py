"""The processes that the launcher starts on its node, and what is known of each."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from toolkit.launch.failure import Failure, first_cause
from toolkit.launch.processes import PAUSE_SIGNALS, is_running, kill_descendants, kill_group, wait_until
from toolkit.launch.roles import ACCELERATE, WORKER, Announce, Hello, Report

_CHILD = "toolkit.launch.child"
_LONGEST_TEMPORARY_FOLDER = 64  # A socket's whole path may have about 100 bytes.
_DYING_SECONDS = 8.0  # A process that is stuck in a driver cannot even be killed.


@dataclass
class Member:
    hello: Hello
    process: psutil.Process
    can_pause: bool = False
    has_ended: bool = False
    failure: Failure | None = None


class Crew:
    def __init__(self, tasks: dict[str, Callable[[Announce], Any]]) -> None:
        """`tasks` holds, by role, what a child runs."""
        self.tasks = tasks
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMPORARY_FOLDER
        # Only its owner can enter the folder, which is what makes it safe to unpickle from the socket.
        self.folder = Path(tempfile.mkdtemp(prefix="toolkit-", dir=None if is_short else "/tmp"))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.folder / "socket"))
        self._listener.listen()
        self._started: dict[str, psutil.Popen] = {}
        self._members: list[Member] = []
        self._failed: list[Member] = []
        self._exit_codes: dict[int, int] = {}
        self._is_killing = False
        threading.Thread(target=self._accept, name="crew", daemon=True).start()

    def arguments(self, role: str) -> list[str]:
        """What follows `python`, or `accelerate launch`, to start a child."""
        return ["-m", _CHILD, str(self.folder / "socket"), role]

    def start(self, role: str, variables: Mapping[str, str]) -> None:
        # Children import what this process would, whatever lies in the working directory.
        paths = {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path), "PYTHONSAFEPATH": "1"}
        before = signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)
        try:
            self._started[role] = psutil.Popen(
                [sys.executable, *self.arguments(role)],
                env={**os.environ, **paths, **variables},
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # So that the terminal's Ctrl-C reaches the launcher alone.
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    @property
    def workers(self) -> list[Member]:
        return [member for member in self._members if member.hello.role == WORKER]

    def has_exited(self, role: str) -> bool:
        """True once its last words have been read too."""
        has_spoken = all(member.has_ended for member in self._members if member.hello.role == role)
        return self._started[role].poll() is not None and has_spoken

    def is_failing(self) -> bool:
        has_crashed = any(self.has_exited(role) and child.returncode for role, child in self._started.items())
        return bool(self._failed or self._exit_codes or has_crashed)

    def knows_cause(self) -> bool:
        return any(member.failure is None or not member.failure.is_echo for member in self._failed)

    def pause(self) -> None:
        for worker in self.workers:
            with suppress(psutil.NoSuchProcess):
                worker.process.send_signal(signal.SIGTERM)

    def end(self) -> Failure | None:
        """Kill whatever still runs, and tell the first cause, if anything had failed before."""
        crashes = [Failure.of_exit(role, child.returncode) for role, child in self._started.items() if child.poll()]
        explained = {member.hello.rank for member in self._failed}
        crashes += [
            Failure.of_exit(f"rank {rank}", code) for rank, code in self._exit_codes.items() if rank not in explained
        ]
        self._is_killing = True
        if any(member.failure is None and member.hello.role == WORKER for member in self._failed):
            # Only Accelerate, as its parent, knows what ended a silent worker, and tells once all have gone.
            for worker in self.workers:
                kill_group(worker.process)
            wait_until(lambda: self.has_exited(ACCELERATE), _DYING_SECONDS)
        self._kill_all()
        return first_cause([*map(self._failure_of, self._failed), *crashes])

    def close(self) -> None:
        self._kill_all()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _kill_all(self) -> None:
        leaders = [*self._started.values(), *(worker.process for worker in self.workers)]
        doomed = [*leaders, *(process for leader in leaders for process in kill_descendants(leader))]
        for leader in leaders:
            kill_group(leader)
        wait_until(lambda: not any(map(is_running, doomed)), _DYING_SECONDS)
        for child in self._started.values():
            child.poll()

    def _failure_of(self, member: Member) -> Failure:
        hello = member.hello
        code = self._started[hello.role].poll() if hello.rank is None else self._exit_codes.get(hello.rank)
        return member.failure or Failure.of_exit(hello.name, code)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection = Connection(self._listener.accept()[0].detach())
                threading.Thread(target=self._listen, args=(connection,), name="crew-member", daemon=True).start()

    def _listen(self, connection: Connection) -> None:
        member = None
        with connection, suppress(OSError, EOFError, psutil.NoSuchProcess):
            hello = connection.recv()
            self._members.append(member := Member(hello, psutil.Process(hello.pid)))
            connection.send_bytes(pickle.dumps(self.tasks[hello.role]))
            while True:
                self._note(member, connection.recv())
        if member is not None and not member.has_ended:
            if not self._is_killing:
                self._failed.append(member)
            member.has_ended = True

    def _note(self, member: Member, report: Report) -> None:
        self._exit_codes = self._exit_codes | report.exit_codes
        if report.failure is not None and not self._is_killing:
            member.failure = report.failure
            self._failed.append(member)
        member.can_pause |= report.can_pause
        member.has_ended = report.has_ended
