"""Ending processes so that none is left behind."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

PAUSE_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.1


def wait_until(is_over: Callable[[], bool], seconds: float = math.inf) -> None:
    deadline = time.monotonic() + seconds
    while not is_over() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_descendants(process: psutil.Process) -> list[psutil.Process]:
    """Returns those that it found."""
    descendants = []
    with suppress(psutil.NoSuchProcess):
        descendants = process.children(recursive=True)
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    return descendants


def kill_group(leader: psutil.Process) -> None:
    """Also reaches the orphans of a leader that has died, unless its id has gone to another process since."""
    if leader.is_running() or not psutil.pid_exists(leader.pid):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, signal.SIGKILL)


def exit_now(status: int) -> NoReturn:
    """An orderly exit would wait for threads that may be stuck in a collective."""
    kill_descendants(psutil.Process())
    os._exit(status)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()


def exit_with_parent() -> None:
    parent = os.getppid()

    def watch() -> None:
        wait_until(lambda: os.getppid() != parent)
        exit_now(1)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()
