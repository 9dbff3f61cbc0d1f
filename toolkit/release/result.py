"""The run's own `model/`."""

from pathlib import Path

from toolkit.errors import RunError
from toolkit.release.files import explaining_lack_of_room
from toolkit.release.setup import Setup
from toolkit.release.weights import write_checkpoint
from toolkit.runs.checkpoints import Checkpoint, DamagedCheckpoint
from toolkit.runs.patience import patiently
from toolkit.runs.pretrained import ADAPTER_CONFIG, CONFIG, MARKS, is_adapter
from toolkit.runs.record import MODEL
from toolkit.runs.writer import RunWriter

ADAPTER = "adapter"
"""Where the adapter is kept once `model/` is the merged model."""


def export_result(writer: RunWriter, step: int, setup: Setup) -> None:
    folder = writer.folder
    checkpoint = Checkpoint(folder, writer.record.run_id, step)
    with explaining_lack_of_room(folder.location, is_temporary=folder.is_remote), folder.scratch() as scratch:
        try:
            write_checkpoint(checkpoint, setup, scratch / MODEL)
        except DamagedCheckpoint as error:
            is_last = step == writer.record.step
            raise RunError(
                f"{folder.location}/{checkpoint.name}",
                f"the result cannot be made from this checkpoint: {error}.",
                "Run the same command again."
                if is_last
                else "Restore it, or add training.load_best_model_at_end=false to take the last step instead.",
            ) from error
        if setup.blueprint.recipe.lora:  # One that an earlier merge has kept may be of another step.
            patiently(lambda: _withdraw(writer, ADAPTER), folder.location, f"Removing {ADAPTER}/")
        publish(writer, scratch / MODEL, MODEL)


def publish(writer: RunWriter, source: Path, name: str) -> None:
    def replace() -> None:
        _withdraw(writer, name)
        writer.folder.publish(source, name, last=ADAPTER_CONFIG if is_adapter(source) else CONFIG)

    patiently(replace, writer.folder.location, f"Writing {name}/")


def _withdraw(writer: RunWriter, name: str) -> None:
    writer.lease.confirm()
    if present := writer.folder.entries(name):
        for mark in present.keys() & MARKS:
            writer.folder.remove(f"{name}/{mark}")
        writer.folder.remove(name)
