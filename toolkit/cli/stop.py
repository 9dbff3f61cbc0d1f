"""`toolkit stop`."""

from toolkit.cli.common import RunArgument
from toolkit.console import say


def stop(run: RunArgument) -> None:
    """Ask a run to save and pause, and end its SLURM job for good."""
    from toolkit.runs.folder import RunFolder
    from toolkit.workflows.jobs import stop_run

    say(stop_run(RunFolder(run, "RUN")))
