"""One job's share of a run: recorded as it starts, and judged as it ends, for the script to carry on or not."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel, ValidationError

from toolkit.console import say
from toolkit.errors import InputError, RunError
from toolkit.launch.failure import Interrupted
from toolkit.launch.slurm.task import Task
from toolkit.runs.access import check_writable, reaching
from toolkit.runs.folder import STOP_REQUEST, RunFolder
from toolkit.runs.job import JOBS, is_stopped, record_job
from toolkit.runs.lease import wait_until_free
from toolkit.runs.record import read_record, timestamp
from toolkit.runs.restart import is_requeued, move_aside, restart_once
from toolkit.runs.writer import RunWriter
from toolkit.training.limits import OUTSIDE_REASONS

IDLE_ATTEMPTS = 3
"""So many in a row may end without a new checkpoint."""

_TALLY = f"{JOBS}/attempts.json"


class _Tally(BaseModel):
    step: int = 0
    """The newest checkpoint when the latest attempt started."""
    attempts: int = 0
    """Those that have started from it."""


@contextmanager
def attempt(task: Task, output_dir: str, *, restart: bool) -> Iterator[None]:
    """Around the training of each task. The first task speaks for the job."""
    try:
        if task.ranks.rank != 0:
            yield
            return
        folder = RunFolder(output_dir)
        tally = _begin(task, folder, restart)
        with _relaying_stop(folder, lambda: _is_stopped(task, folder)):
            yield
        _end(task, folder, tally)
    except Interrupted as interruption:
        # The status of a process that the signal had killed, which the script does not take for a failure.
        say(f"{interruption.problems[0].place}: {interruption.problems[0].cause}")
        sys.exit(128 + signal.SIGTERM)
    except Exception:
        with suppress(OSError):
            task.failed.touch()
        raise


def record_successor(task: Task, job_id: str) -> None:
    if task.ranks.rank == 0 and task.run_note.exists():
        folder = RunFolder(os.fsdecode(task.run_note.read_bytes()))
        with reaching(folder):
            record_job(folder, job_id, os.environ.get("SLURM_JOB_NAME"), None)


def _begin(task: Task, folder: RunFolder, restart: bool) -> _Tally:
    if not task.notes.is_dir():
        cause = f"The first task does not see {task.notes}, so it would miss the warning of the time limit."
        raise InputError("the job", cause, "Submit from a folder that the nodes and the container share.")
    check_writable(folder)
    wait_until_free(folder)
    with reaching(folder):
        if restart:
            # Now and not after the preparation: if the job ends within that, its next attempt will not do it.
            _restart(task, folder)
        record_job(folder, task.job_id, os.environ.get("SLURM_JOB_NAME"), task.log)
        tally = _Tally(step=_saved_step(folder))
        with suppress(ValidationError):
            earlier = _Tally.model_validate_json(folder.read(_TALLY) or b"")
            tally = earlier if is_requeued() and earlier.step == tally.step else tally
        _check_progress(tally)
        tally.attempts += 1
        folder.write(_TALLY, tally.model_dump_json().encode())
    say(f"Job {task.job_id} starts at {timestamp()}, from step {tally.step:,}.")
    task.run_note.write_bytes(os.fsencode(folder.location))
    if not _is_stopped(task, folder):
        task.unfinished.touch()
    return tally


def _restart(task: Task, folder: RunFolder) -> None:
    """SLURM also requeues a job that never got this far, as when a node fails to start it."""
    mark = f"{JOBS}/restarted-{task.job_id}"
    with RunWriter(folder):
        if "TOOLKIT_PREDECESSOR" in os.environ or folder.read(mark) is not None:
            restart_once(folder)
        else:
            move_aside(folder)
        folder.write(mark, b"")


def _end(task: Task, folder: RunFolder, tally: _Tally) -> None:
    task.unfinished.unlink(missing_ok=True)
    record = read_record(folder)
    if record is None or record.state != "paused" or record.reason not in OUTSIDE_REASONS or _is_stopped(task, folder):
        return
    if record.saved_step == tally.step:
        _check_progress(tally)
    task.unfinished.touch()
    say("The run goes back into the queue.")


def _saved_step(folder: RunFolder) -> int:
    return record.saved_step if (record := read_record(folder)) else 0


def _check_progress(tally: _Tally) -> None:
    if tally.attempts >= IDLE_ATTEMPTS:
        raise RunError(
            "the job",
            f"{tally.attempts} attempts in a row have ended without a checkpoint after step {tally.step:,}.",
            "If starting or the final export takes too long, ask for more time, and run `toolkit prepare` first. "
            "If the last save does, raise the profile's `warning`. Then submit again.",
        )


def _is_stopped(task: Task, folder: RunFolder) -> bool:
    """`toolkit stop` may not have known of this job yet, and marked the one that submitted it."""
    return any(is_stopped(folder, job) for job in (task.job_id, os.environ.get("TOOLKIT_PREDECESSOR")) if job)


@contextmanager
def _relaying_stop(folder: RunFolder, is_wanted: Callable[[], bool]) -> Iterator[None]:
    """A launch discards any request to stop that it finds, so one that came during start-up is made again."""
    is_over = threading.Event()

    def relay() -> None:
        while not is_over.wait(10 if folder.is_remote else 1):
            with suppress(Exception):  # The run's writer reports trouble with the store.
                if is_wanted():
                    folder.write(STOP_REQUEST, b"")

    threading.Thread(target=relay, name="stop-relay", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
