"""All that can be seen of a run from outside, once or as it changes."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from toolkit.console import warn
from toolkit.errors import ToolkitError
from toolkit.runs.folder import RunFolder
from toolkit.runs.health import read_health
from toolkit.runs.patience import describe, patience_seconds
from toolkit.workflows.jobs import run_status

# A bucket charges for each request, and a scheduler serves the whole site.
POLL_SECONDS = {"local": 1.0, "bucket": 5.0, "job": 10.0}


def look(folder: RunFolder) -> dict[str, Any]:
    """The object that `status --json` prints."""
    status = run_status(folder)
    return asdict(status) | asdict(read_health(folder, is_running=status.state == "running"))


def follow(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """The first look and each that differs, until the run is neither queued nor running."""
    yield (shown := look(folder))
    while shown["state"] in ("queued", "running"):
        pause = POLL_SECONDS["job" if shown["job_id"] else "bucket" if folder.is_remote else "local"]
        sight = _look_after(pause, folder)
        if _news(sight) != _news(shown):
            yield (shown := sight)


def _news(sight: dict[str, Any]) -> dict[str, Any]:
    """A stall is news once a minute."""
    return sight | {"stalled_seconds": sight["stalled_seconds"] and sight["stalled_seconds"] // 60}


def _look_after(pause: float, folder: RunFolder) -> dict[str, Any]:
    """The run has been read before, so a failure now is taken for an outage."""
    deadline = None
    while True:
        time.sleep(pause)
        try:
            return look(folder)
        except ToolkitError as error:
            if deadline is None:
                deadline = time.monotonic() + patience_seconds()
                warn(f"{describe(error)} Trying again for up to {patience_seconds():g} s.")
            if time.monotonic() >= deadline:
                raise
