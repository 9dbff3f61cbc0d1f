"""What the three kinds of child do, and what they tell the launcher.

Each starts with the pausing signals blocked, since a scheduler may send them to every process of a job.
"""

import logging
import os
import runpy
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from toolkit.console import console
from toolkit.launch.accelerate_settings import forget_accelerate
from toolkit.launch.failure import Failure
from toolkit.launch.processes import PAUSE_SIGNALS
from toolkit.launch.ranks import torch_ranks
from toolkit.recipe.parallel import ParallelConfig
from toolkit.training.limits import Limits
from toolkit.training.placement import Placement

PREPARATION, ACCELERATE, WORKER = "preparation", "accelerate launch", "worker"
_EXIT_SECONDS = 5.0  # Accelerate and the launcher have to end within a time limit too, after the workers.

Announce = Callable[[], None]
"""Tells the launcher that a signal would now pause the run."""


@dataclass(frozen=True)
class Hello:
    role: str
    pid: int
    rank: int | None = None

    @property
    def name(self) -> str:
        return self.role if self.rank is None else f"rank {self.rank}"


@dataclass(frozen=True)
class Report:
    can_pause: bool = False
    has_ended: bool = False
    failure: Failure | None = None
    exit_codes: dict[int, int] = field(default_factory=dict)
    """From Accelerate: those of the ranks that did not exit with 0."""


@dataclass(frozen=True)
class Job:
    """What a launch runs. It is pickled, so its functions are those of a module, or partials of them."""

    prepare: Callable[[], None]
    """Runs once on each node, before any worker starts."""
    work: Callable[[Placement, Limits], None]
    parallel: ParallelConfig
    stop_at_step: int | None = None
    deadline: float | None = None
    """On the clock of `time.monotonic`, which all processes of a machine share."""
    warning: Path | None = None


@dataclass(frozen=True)
class _AnnouncingLimits(Limits):
    announce: Announce = field(kw_only=True)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        with super().catching_signals():
            self.announce()
            yield


def run_preparation(job: Job, _: Announce) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
    job.prepare()


def run_worker(job: Job, announce: Announce) -> None:
    deadline = None if job.deadline is None else job.deadline - _EXIT_SECONDS
    limits = _AnnouncingLimits(job.stop_at_step, deadline, job.warning, announce=announce)
    # Only the launcher ends a worker early: one that died of a signal would take rank 0's export along.
    for number in PAUSE_SIGNALS:
        signal.signal(number, lambda *_: limits.signalled.set())
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
    forget_accelerate(os.environ)
    placement = torch_ranks(os.environ).placement(job.parallel)
    console.quiet = placement.rank != 0
    job.work(placement, limits)


def run_accelerate(arguments: list[str], _: Announce) -> dict[int, int]:
    """`accelerate launch`. The signals stay blocked: on one it would give the workers 30 s to save, and then fail."""
    logging.disable(logging.ERROR)  # It would comment on each worker that ends, which the launcher does better.
    sys.argv = ["accelerate launch", *arguments]
    try:
        runpy.run_module("accelerate.commands.launch", run_name="__main__")
    except Exception as error:
        if type(error).__name__ != "ChildFailedError":
            raise
        return {rank: failure.exitcode for rank, failure in vars(error)["failures"].items()}
    return {}
