"""A process of our own launch: `python -m toolkit.launch.child SOCKET ROLE`.

It gets its task over the launcher's socket, so no recipe is read twice and no secret is written down.
It reports there how it ended, prints no failure itself, and exits when the socket closes.
"""

import os
import pickle
import shutil
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import NoReturn

from toolkit.launch.failure import Failure
from toolkit.launch.processes import exit_now, flush_output
from toolkit.launch.roles import WORKER, Hello, Report
from toolkit.upstream.startup import calm_libraries


def main(socket: Path, role: str) -> None:
    hello = Hello(role, os.getpid(), int(os.environ["RANK"]) if role == WORKER else None)
    try:
        launcher = Client(str(socket))
        launcher.send(hello)
        task = launcher.recv_bytes()
    except (OSError, EOFError):
        _follow_launcher_out(socket)
    # The launcher learns of a death from the end of the connection, so a forked helper must not keep it open.
    os.register_at_fork(after_in_child=launcher.close)
    threading.Thread(target=_watch, args=(launcher, socket), name="launcher-watch", daemon=True).start()
    calm_libraries()
    try:
        result = pickle.loads(task)(lambda: launcher.send(Report(can_pause=True)))
    except BaseException as error:
        flush_output()
        with suppress(OSError):
            launcher.send(Report(has_ended=True, failure=Failure.of(error, hello.name)))
        exit_now(1)
    launcher.send(Report(has_ended=True, exit_codes=result or {}))
    # Python restores the default handlers as it exits, and a late wish to pause must not look like a crash.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)


def _watch(launcher: Connection, socket: Path) -> None:
    with suppress(OSError, EOFError):
        launcher.recv_bytes()
    _follow_launcher_out(socket)


def _follow_launcher_out(socket: Path) -> NoReturn:
    shutil.rmtree(socket.parent, ignore_errors=True)
    exit_now(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
