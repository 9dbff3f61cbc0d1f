"""Which model of a run is wanted."""

from dataclasses import dataclass

from toolkit.errors import InputError
from toolkit.recipe.release import WeightType
from toolkit.runs.access import reaching
from toolkit.runs.checkpoints import complete_steps
from toolkit.runs.folder import RunFolder
from toolkit.runs.record import RunRecord


@dataclass(frozen=True)
class Choice:
    step: int | None = None
    best: bool = False
    merge: bool = False
    dtype: WeightType = "float32"
    base_model: str | None = None
    """Where the base model is to be found, if not where the run found it."""


def choose_step(folder: RunFolder, record: RunRecord, choice: Choice) -> int:
    if choice.step is not None and choice.best:
        raise InputError("--best", "--step names a step too.", "Give one of the two.")
    final = record.model_step if record.state == "finished" else None
    step = record.best_step if choice.best else final if choice.step is None else choice.step
    if step is not None and step == final:
        return step
    with reaching(folder):
        kept = complete_steps(folder, record.run_id)
    if step is not None and step in kept:
        return step
    remedy = f"Give --step with one that is kept: {', '.join(map(str, kept))}." if kept else "It has no checkpoint."
    if step is not None:
        raise InputError(
            "--best" if choice.best else "--step", f"step {step} of {folder.location} is not kept.", remedy
        )
    if choice.best:
        raise InputError("--best", f"{folder.location} has saved no step with a validation loss.", remedy)
    raise InputError(
        folder.place,
        f"{folder.location} is not finished: it is at step {record.step:,} of {record.max_steps:,}.",
        f"{remedy} Or give --best." if record.best_step in kept else remedy,
    )
