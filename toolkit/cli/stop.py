"""`toolkit stop`."""

from toolkit.cli.common import RunArgument
from toolkit.console import say


def stop(run: RunArgument) -> None:
    """Ask a run to save and pause."""
    from toolkit.runs.folder import RunFolder
    from toolkit.runs.status import request_stop

    state = request_stop(RunFolder(run, "RUN"))
    say(f"{run} will save and pause after its next step." if state == "running" else f"{run} is already {state}.")
