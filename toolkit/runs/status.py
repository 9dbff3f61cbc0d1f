"""Looking at a run from outside, and asking it to pause."""

from dataclasses import dataclass, field

from toolkit.errors import InputError
from toolkit.runs.access import reaching
from toolkit.runs.checkpoints import complete_steps
from toolkit.runs.folder import STOP_REQUEST, RunFolder
from toolkit.runs.lease import is_held
from toolkit.runs.metrics import newest_first
from toolkit.runs.record import RECORD, RunRecord, State, read_record


@dataclass(frozen=True)
class Status:
    state: State
    reason: str | None = None
    step: int = 0
    max_steps: int | None = None
    world_size: int | None = None
    strategy: str | None = None
    precision: str | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    parameters_on_rank0: int | None = None
    checkpoints: list[int] = field(default_factory=list)
    best_step: int | None = None
    loss: float | None = None
    eval_loss: float | None = None
    job_id: str | None = None
    queue_state: str | None = None
    """The scheduler's word for the job, such as `PENDING`."""
    log: str | None = None


def require_record(folder: RunFolder) -> RunRecord:
    record = read_record(folder)
    if record is None:
        raise InputError(
            folder.place, f"{folder.location} is not a run: it has no {RECORD}.", "Give the output_dir of a recipe."
        )
    return record


def read_status(folder: RunFolder) -> Status:
    with reaching(folder):
        # Asked before and after, since a run may end or begin while its record is being read.
        was_held = is_held(folder)
        if was_held and RECORD not in folder.entries():
            return Status("running")
        record = require_record(folder)
        state, reason = record.state, record.reason
        # The record changes only when a launch has loaded its checkpoint, which may take minutes.
        if was_held or is_held(folder):
            state, reason = "running", None
        elif state == "running":
            state, reason = "interrupted", "its process ended without warning"
        checkpoints = complete_steps(folder, record.run_id)
        latest = next((entry for entry, _ in newest_first(folder) if "loss" in entry), {})
    attempt = record.attempts[-1] if record.attempts else None
    return Status(
        state=state,
        reason=reason,
        step=max(record.step, latest.get("step", 0), *checkpoints),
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
        eval_loss=record.eval_loss,
    )


def request_stop(folder: RunFolder) -> State:
    """Ask the run to save and pause if it is running, and return the state in which it was found."""
    state = read_status(folder).state
    if state == "running":
        with reaching(folder):
            folder.write(STOP_REQUEST, b"")
    return state
