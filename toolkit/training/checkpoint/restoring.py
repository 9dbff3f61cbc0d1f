"""Choosing the newest checkpoint that is whole, and loading it."""

from toolkit.console import say, warn
from toolkit.errors import RunError
from toolkit.runs.checkpoints import Checkpoint, DamagedCheckpoint, list_checkpoints
from toolkit.runs.folder import RunFolder
from toolkit.runs.patience import patiently
from toolkit.training.checkpoint.reader import CheckpointReader
from toolkit.training.checkpoint.state import TrainingState
from toolkit.training.progress import Progress
from toolkit.training.world import World


def restore_newest(state: TrainingState, folder: RunFolder, world: World, *, has_saved: bool) -> Progress:
    """A run that has never completed a save begins at step 0. One that has, never does."""
    steps = []
    if world.is_main:
        steps = [found.step for found in patiently(lambda: list_checkpoints(folder), folder.location, "Listing")]
    for step in reversed(world.gather(steps)[0]):
        checkpoint = Checkpoint(folder, step)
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
            return Progress(**reader.scalars["progress"])
        warn(f"{folder.location}/{checkpoint.name} cannot be used: {damage}.")
    if has_saved:
        raise RunError(
            folder.location,
            "none of this run's checkpoints is whole.",
            "Restore one from a backup, or add --restart to move the run aside and train from the beginning.",
        )
    return Progress()
