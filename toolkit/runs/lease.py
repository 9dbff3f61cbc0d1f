"""One writer at a time: `lease.json` names the process that owns a run, and is renewed while it lives.

A file lock would not do, since object stores have none and cluster filesystems often do not honour one.
"""

import os
import socket
import time
import uuid
from pathlib import Path

import psutil
from pydantic import BaseModel, ValidationError

from toolkit.console import say
from toolkit.errors import InputError, RunError
from toolkit.runs.folder import RunFolder

LEASE = "lease.json"
EXPIRY_SECONDS = 60.0
_SETTLE_SECONDS = 0.5


class Holder(BaseModel):
    token: str
    host: str
    process_table: str
    pid: int
    process_started: float
    renewed: float

    def is_alive(self) -> bool | None:
        """Whether the process runs, or None if it is on another host and its lease has yet to expire."""
        if self.process_table != _process_table():
            return None if time.time() - self.renewed < EXPIRY_SECONDS else False
        try:
            process = psutil.Process(self.pid)
            return process.status() != psutil.STATUS_ZOMBIE and abs(_started(process) - self.process_started) < 2
        except psutil.NoSuchProcess:
            return False


def _process_table() -> str:
    """Names the processes that this one can see: containers on one host share its name, but not their ids."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    if not (boot.exists() and namespace.exists()):
        return socket.gethostname()
    return f"{socket.gethostname()} {boot.read_text().strip()} {namespace.readlink()}"


def _started(process: psutil.Process) -> float:
    # Counted from boot, so that setting the clock does not turn a live process into another one.
    return process.create_time() - psutil.boot_time()


def read_holder(folder: RunFolder) -> Holder | None:
    try:
        return Holder.model_validate_json(folder.read(LEASE) or b"")
    except ValidationError:
        return None


def wait_until_free(folder: RunFolder) -> None:
    """Return once nobody holds the run, and refuse if somebody does."""
    holder = read_holder(folder)
    if holder is None or holder.is_alive() is False:
        return
    if holder.is_alive() is None:
        say(f"The run was last active on {holder.host}. Waiting up to {EXPIRY_SECONDS:g} s to see if it still is.")
        # Our own clock bounds the wait, in case the other host's clock is ahead.
        deadline = time.monotonic() + EXPIRY_SECONDS
        while (current := read_holder(folder)) == holder:
            if holder.is_alive() is False or time.monotonic() > deadline:
                return
            time.sleep(1)
        if current is None:
            return
    raise _already_running(folder, holder)


def _already_running(folder: RunFolder, holder: Holder | None) -> InputError:
    where = f" as process {holder.pid} on {holder.host}" if holder else ""
    return InputError(
        folder.place,
        f"{folder.location} is already running{where}.",
        f"Pause it with `toolkit stop {folder.location}`, or choose another output_dir.",
    )


class Lease:
    """Taken on construction."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._holder = Holder(
            token=uuid.uuid4().hex,
            host=socket.gethostname(),
            process_table=_process_table(),
            pid=os.getpid(),
            process_started=_started(psutil.Process()),
            renewed=time.time(),
        )
        try:
            folder.write_new(LEASE, self._content())
        except FileExistsError:
            self._take_over()

    def _take_over(self) -> None:
        # The first pause lets a file that was just created get its content. After the second,
        # only the last of several launches that found the same dead holder still reads its own token.
        time.sleep(_SETTLE_SECONDS)
        wait_until_free(self._folder)
        self._folder.write(LEASE, self._content())
        time.sleep(_SETTLE_SECONDS)
        holder = read_holder(self._folder)
        if holder is None or holder.token != self._holder.token:
            raise _already_running(self._folder, holder)

    def _content(self) -> bytes:
        return self._holder.model_copy(update={"renewed": time.time()}).model_dump_json().encode()

    def confirm(self) -> None:
        """Stop if another launch has taken the run, as it may after an outage longer than the lease."""
        holder = read_holder(self._folder)
        if holder is not None and holder.token != self._holder.token:
            raise RunError(
                self._folder.location,
                f"process {holder.pid} on {holder.host} has taken this run over.",
                "Leave the run to it; this process writes nothing more.",
            )

    def renew(self) -> None:
        self.confirm()
        self._folder.write(LEASE, self._content())

    def release(self) -> None:
        self.confirm()
        self._folder.remove(LEASE)
