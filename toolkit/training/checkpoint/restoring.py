"""Choosing the newest checkpoint that is whole, and loading it."""

from toolkit.console import say, warn
from toolkit.errors import RunError
from toolkit.runs.checkpoints import Checkpoint, DamagedCheckpoint, list_checkpoints
from toolkit.runs.folder import RunFolder
from toolkit.runs.patience import patiently
from toolkit.runs.record import RunRecord
from toolkit.training.checkpoint.reader import CheckpointReader
from toolkit.training.checkpoint.state import TrainingState
from toolkit.training.progress import Progress
from toolkit.training.world import World


def restore_newest(state: TrainingState, folder: RunFolder, record: RunRecord, world: World) -> Progress:
    """A run that has never completed a save begins at step 0. One that has, never does."""
    steps: set[int] = set()
    if world.is_main:
        listed = patiently(lambda: list_checkpoints(folder, record.run_id), folder.location, "Listing the checkpoints")
        steps = {found.step for found in listed}
    steps = world.gather(steps)[0]
    # The one that the record names is tried even if it is gone, so that this is reported.
    for step in sorted((steps | {record.saved_step}) - {0}, reverse=True):
        checkpoint = Checkpoint(folder, record.run_id, step)
        try:
            reader = CheckpointReader(checkpoint)
            damage = None
        except DamagedCheckpoint as error:
            damage = str(error)
        # Restoring may run collectives, so either all ranks try it or none does.
        if not (damage := world.first(damage)):
            try:
                state.restore(reader)
            except DamagedCheckpoint as error:
                damage = str(error)
        if not (damage := world.first(damage)):
            say(f"Continuing from step {step:,}.")
            if (best := reader.progress.best_step) and best not in steps and best != record.best_step:
                warn(f"The best step is {best:,} again, whose checkpoint was removed when a better one came.")
            return reader.progress
        warn(f"{folder.location}/{checkpoint.name} cannot be used: {damage}.")
    if record.saved_step:
        raise RunError(
            folder.location,
            "none of this run's checkpoints is whole.",
            "Restore one from a backup, or add --restart to move the run aside and train from the beginning.",
        )
    return Progress()
