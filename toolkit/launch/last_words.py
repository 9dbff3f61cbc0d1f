"""How a worker of an outside launcher fails: of the workers on a node, only the first to fail says why."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from toolkit.console import console, say
from toolkit.launch.failure import Failure
from toolkit.launch.processes import exit_now, flush_output
from toolkit.upstream.torchrun import attempt_folder, tell_torchrun

_ECHO_SECONDS = 5.0


@contextmanager
def failing_once(rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failure = Failure.of(error, f"rank {rank}")
        if failure.is_echo:
            # The rank that knows the cause may still be cleaning up, and the launcher ends it once we exit.
            time.sleep(_ECHO_SECONDS)
        with _taking_turn(str(failure.as_error())) as first_cause:
            if first_cause is None:
                console.quiet = False
                if failure.traceback:
                    say(failure.traceback.rstrip())
                console.print(f"error: {failure.as_error()}", style="red")
            flush_output()
        tell_torchrun(first_cause or str(failure.as_error()))
        exit_now(failure.as_error().exit_status)


@contextmanager
def _taking_turn(cause: str) -> Iterator[str | None]:
    """Yields the cause that another worker has shown, or None to the first."""
    with ExitStack() as stack:
        shown = note = None
        with suppress(OSError):  # Without a note, each worker speaks.
            if path := _note_path():
                note = stack.enter_context(
                    os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb+", 0)
                )
                fcntl.flock(note, fcntl.LOCK_EX)
                shown = note.read().decode(errors="replace") or None
        yield shown
        if note is not None and shown is None:
            with suppress(OSError):
                note.write(cause.encode())


def _note_path() -> Path | None:
    """A file that the workers of this attempt on this node share, and no others."""
    if folder := attempt_folder():
        return folder / "toolkit-failure"
    if "SLURM_STEP_ID" in os.environ:
        step = "-".join(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))
        return Path(tempfile.gettempdir()) / f"toolkit-failure-{step}-{os.getppid()}"
    return None
