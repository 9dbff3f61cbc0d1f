"""Using a run that has no `model/` yet."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit.console import say
from toolkit.errors import InputError
from toolkit.release.files import explaining_lack_of_room
from toolkit.release.stored import StoredRun
from toolkit.release.weights import write_checkpoint
from toolkit.runs.access import reaching
from toolkit.runs.checkpoints import complete_steps
from toolkit.runs.folder import RunFolder
from toolkit.runs.pretrained import is_run
from toolkit.runs.record import MODEL
from toolkit.runs.status import require_record


@contextmanager
def as_model(name: str, place: str) -> Iterator[str]:
    """`name` itself, or for an unfinished run a temporary folder with the model of its newest checkpoint."""
    steps = _steps_if_unfinished(RunFolder(name, place)) if is_run(name) else None
    if steps is None:
        yield name
        return
    if not steps:
        raise InputError(place, f"{name} has no model yet, and no checkpoint.", "Wait until it has saved one.")
    run = StoredRun(RunFolder(name, place))
    say(f"{name} is not finished, so this is its checkpoint of step {steps[-1]:,}.")
    with tempfile.TemporaryDirectory() as scratch:
        with explaining_lack_of_room(name, is_temporary=True), run.checkpoint(steps[-1]) as checkpoint:
            write_checkpoint(checkpoint, run.setup, Path(scratch) / MODEL)
        yield f"{scratch}/{MODEL}"


def _steps_if_unfinished(folder: RunFolder) -> list[int] | None:
    with reaching(folder):
        record = require_record(folder)
        return None if record.state == "finished" else complete_steps(folder, record.run_id)
