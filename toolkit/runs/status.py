"""Looking at a run from outside, and asking it to pause."""

from dataclasses import dataclass

from toolkit.errors import InputError
from toolkit.runs.access import reaching
from toolkit.runs.checkpoints import complete_manifests
from toolkit.runs.folder import RunFolder
from toolkit.runs.lease import read_holder
from toolkit.runs.metrics import read_metrics
from toolkit.runs.record import RECORD, RunRecord, State, read_record

STOP_REQUEST = "stop-requested"


@dataclass(frozen=True)
class Status:
    state: State
    reason: str | None
    step: int
    max_steps: int
    world_size: int | None
    strategy: str | None
    precision: str | None
    parameters: int | None
    trainable_parameters: int | None
    parameters_on_rank0: int | None
    checkpoints: list[int]
    best_step: int | None
    loss: float | None
    eval_loss: float | None


def require_record(folder: RunFolder) -> RunRecord:
    record = read_record(folder)
    if record is None:
        raise InputError(
            folder.place, f"{folder.location} is not a run: it has no {RECORD}.", "Give the output_dir of a recipe."
        )
    return record


def _is_held(folder: RunFolder) -> bool:
    holder = read_holder(folder)
    return holder is not None and holder.is_alive() is not False


def read_status(folder: RunFolder) -> Status:
    with reaching(folder):
        # Asked before and after, since a run may end or begin while its record is being read.
        was_held = _is_held(folder)
        record = require_record(folder)
        state, reason = record.state, record.reason
        if state == "running" and not was_held and not _is_held(folder):
            state, reason = "interrupted", "its process ended without warning"
        checkpoints = [manifest.step for manifest in complete_manifests(folder)]
        latest = {key: value for entry in read_metrics(folder) for key, value in entry.items()}
    attempt = record.attempts[-1] if record.attempts else None
    return Status(
        state=state,
        reason=reason,
        step=max(record.step, latest.get("step", 0)),
        max_steps=record.max_steps,
        world_size=attempt.world_size if attempt else None,
        strategy=attempt.strategy if attempt else None,
        precision=attempt.precision if attempt else None,
        parameters=record.parameters,
        trainable_parameters=record.trainable_parameters,
        parameters_on_rank0=attempt.parameters_on_rank0 if attempt else None,
        checkpoints=checkpoints,
        best_step=record.best_step,
        loss=latest.get("loss"),
        eval_loss=latest.get("eval_loss"),
    )


def request_stop(folder: RunFolder) -> State:
    """Ask the run to save and pause if it is running, and return the state in which it was found."""
    state = read_status(folder).state
    if state == "running":
        with reaching(folder):
            folder.write(STOP_REQUEST, b"")
    return state
