"""`toolkit record-job`, which only job scripts use: their own shell may have no Python."""

from typing import Annotated

import typer

from toolkit.errors import InputError


def record_job(job_id: Annotated[int, typer.Argument(metavar="ID", min=1)]) -> None:
    """Note in the run's folder which job continues it."""
    from toolkit.launch.slurm.attempt import record_successor
    from toolkit.launch.slurm.task import find_task

    if (task := find_task()) is None:
        raise InputError("record-job", "This is not a task of a job script.", "Queue a run with `toolkit submit`.")
    record_successor(task, str(job_id))
