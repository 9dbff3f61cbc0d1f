"""Riding out an outage of the store."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

from toolkit.console import warn
from toolkit.errors import InputError, RunError, ToolkitError
from toolkit.recipe.duration import seconds_in
from toolkit.runs.checkpoints import DamagedCheckpoint
from toolkit.storage import without_secrets

Result = TypeVar("Result")

_VARIABLE = "TOOLKIT_STORAGE_PATIENCE"
_LONGEST_PAUSE = 15.0


def patience_seconds() -> float:
    try:
        return seconds_in(os.environ.get(_VARIABLE, "10min"))
    except ValueError as error:
        raise InputError(f"${_VARIABLE}", f"{error}.", "Correct the variable, or unset it.") from error


def patiently(action: Callable[[], Result], place: str, doing: str) -> Result:
    """Repeat `action`, which must be safe to repeat, until it works or the patience runs out."""
    deadline: float | None = None
    pause = 0.5
    while True:
        try:
            return action()
        except (ToolkitError, DamagedCheckpoint):
            raise
        # Storage clients share no base class for a dropped connection, a throttled request or a full disk.
        except Exception as error:
            if deadline is None:
                deadline = time.monotonic() + patience_seconds()
                warn(f"{doing} failed ({describe(error)}). Trying again for up to {patience_seconds():g} s.")
            if time.monotonic() >= deadline:
                raise RunError(
                    place,
                    f"{doing} failed for {patience_seconds():g} s: {describe(error)}",
                    "Earlier checkpoints are whole. Once the storage works and has room, run the same command again.",
                ) from error
        time.sleep(min(pause, max(deadline - time.monotonic(), 0)))
        pause = min(pause * 2, _LONGEST_PAUSE)


def describe(error: BaseException) -> str:
    return without_secrets(str(error).partition("\n")[0]) or type(error).__name__
