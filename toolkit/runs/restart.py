"""`--restart`: moving a run out of the way of a new one."""

import os
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from toolkit.console import say
from toolkit.runs.access import REPLACED, contents, reaching
from toolkit.runs.folder import RunFolder
from toolkit.runs.record import RECORD


def is_requeued() -> bool:
    """A scheduler repeats the command as it was typed, and must not throw the run away each time."""
    marks = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "TOOLKIT_PREDECESSOR")
    return any(os.environ.get(name, "0") != "0" for name in marks)


def restart_once(folder: RunFolder) -> None:
    if is_requeued():
        say("This job was requeued, so --restart is not applied again.")
    else:
        move_aside(folder)


def move_aside(folder: RunFolder) -> None:
    """The record goes last, so that the folder is a run until it is empty. The caller holds the lease."""
    with reaching(folder):
        if not (names := contents(folder)):
            return
        base = folder.location if folder.is_remote else folder.path()
        base += f"{'.' if _has_room_beside(folder) else '/'}{REPLACED}{datetime.now(UTC):%Y%m%d-%H%M%S}"
        choices = (RunFolder(f"{base}-{number}" if number > 1 else base) for number in count(1))
        aside = next(choice for choice in choices if not choice.entries())
        folder.move(sorted(names, key=lambda name: name == RECORD), aside)
    say(f"The earlier run is now {aside.location}.")


def _has_room_beside(folder: RunFolder) -> bool:
    """Beside a bucket is another bucket, and beside a container's volume is a disk that goes with the container."""
    if folder.is_remote:
        return "/" in folder.path()
    path = Path(folder.path())
    return not path.is_mount() and os.access(path.parent, os.W_OK)
