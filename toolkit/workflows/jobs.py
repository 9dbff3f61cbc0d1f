"""A run together with its SLURM job: what `status` shows, and what `stop` ends."""

from dataclasses import dataclass, replace

from toolkit.launch.slurm import scheduler
from toolkit.launch.slurm.scheduler import QueuedJob, Refusal
from toolkit.runs.access import reaching
from toolkit.runs.folder import RunFolder
from toolkit.runs.job import JobRecord, is_stopped, last_attempt, read_jobs, stop_job
from toolkit.runs.lease import is_held
from toolkit.runs.record import RECORD
from toolkit.runs.status import Status, read_status, request_stop


@dataclass(frozen=True)
class Job:
    record: JobRecord
    found: QueuedJob | None
    """As the scheduler knows it, if it does."""

    @property
    def is_live(self) -> bool:
        return self.found is not None and not self.found.has_ended


def live_jobs(folder: RunFolder) -> list[Job]:
    """The run's jobs that may yet train it."""
    jobs = _look_up(_records(folder))
    with reaching(folder):
        return [job for job in jobs if job.is_live and not is_stopped(folder, job.record.id)]


def run_status(folder: RunFolder) -> Status:
    records = _records(folder)
    if not records:
        return read_status(folder)
    # The queue is asked first, so that the run's own files are the newer news.
    job = _current(records)
    record = job.record if job else records[-1]
    with reaching(folder):
        status = read_status(folder) if is_held(folder) or RECORD in folder.entries() else Status("queued")
        has_trained = last_attempt(folder) != record.last_attempt
        was_stopped = is_stopped(folder, record.id)
    queue_state = job.found.state if job and job.found else None
    status = replace(status, job_id=record.id, queue_state=queue_state, log=record.log)
    if status.state == "running":
        return status
    if job and job.found and job.is_live and not was_stopped:
        return _while_live(status, job.found, has_trained)
    if has_trained:
        return status
    if was_stopped:
        return _untouched(status, f"job {record.id} was stopped before it trained")
    if job is None:
        return replace(status, state="queued", reason="as last recorded; SLURM cannot be asked from here")
    if record.preparation and job.found and (job.found.reason or "").startswith("DependencyNever"):
        return replace(status, state="failed", reason=f"its preparation, job {record.preparation}, did not succeed")
    if queue_state in ("CANCELLED", "COMPLETED"):
        return _untouched(status, f"job {record.id} was {queue_state.lower()} before it trained")
    ending = f"ended as {queue_state}" if queue_state else "left the queue"
    return replace(status, state="failed", reason=f"job {record.id} {ending} before it trained; see its log")


def stop_run(folder: RunFolder) -> str:
    """Pause the run and end its jobs for good. Returns what to tell the user."""
    records = _records(folder)
    try:
        jobs, can_cancel = [job.record for job in _look_up(records) if job.is_live], True
    except Refusal:
        jobs, can_cancel = records[-1:] if run_status(folder).state != "finished" else [], False
    with reaching(folder):
        for job in jobs:
            stop_job(folder, job.id)
        is_training = is_held(folder)
    if is_training and request_stop(folder) == "running":
        # Any job that still waits is a successor. The one that trains must be left to save.
        if can_cancel and (waiting := [job.record.id for job in _look_up(jobs) if job.found and _waits(job.found)]):
            scheduler.cancel(waiting)
        return f"{folder.location} will save and pause after its next step." + " Its job ends then." * bool(jobs)
    if not jobs:
        return f"{folder.location} is already {run_status(folder).state}."
    ids = [job_id for job in jobs for job_id in (job.id, job.preparation) if job_id]
    if not can_cancel:
        return (
            f"SLURM cannot be asked from here. If job {ids[0]} is still queued, it will end as soon as it starts. "
            f"To take it out of the queue now, run: scancel {' '.join(ids)}"
        )
    scheduler.cancel(ids)
    return f"Job {ids[0]} is cancelled. Submit {folder.location} again to continue it."


def _records(folder: RunFolder) -> list[JobRecord]:
    with reaching(folder):
        return read_jobs(folder)


def _look_up(records: list[JobRecord]) -> list[Job]:
    found = scheduler.find_jobs([record.id for record in records]) if records else {}
    return [_job(record, found.get(record.id)) for record in records]


def _job(record: JobRecord, found: QueuedJob | None) -> Job:
    return Job(record, found if found and record.name in (None, found.name) else None)


def _current(records: list[JobRecord]) -> Job | None:
    """The job that runs, or else one that waits, or else the latest. None where SLURM cannot be asked."""
    try:
        jobs = _look_up(records)
    except Refusal:
        return None
    job = max(reversed(jobs), key=lambda job: (job.is_live, job.is_live and _runs(job.found)))
    return job if job.found else _job(job.record, scheduler.recall_job(job.record.id))


def _runs(job: QueuedJob | None) -> bool:
    return job is not None and job.state == "RUNNING"


def _waits(job: QueuedJob) -> bool:
    return job.state == "PENDING" or job.state.startswith("REQUEUE")


def _while_live(status: Status, job: QueuedJob, has_trained: bool) -> Status:
    """The job is there, and no process of it holds the run."""
    if has_trained and status.state in ("finished", "failed") and not _waits(job):
        return status
    if _runs(job):
        return replace(status, state="running", reason="its job is " + ("winding up" if has_trained else "starting"))
    return replace(status, state="queued", reason=job.reason and f"waiting for: {job.reason}")


def _untouched(status: Status, reason: str) -> Status:
    """What a job leaves that ended without a fault and without a step."""
    if status.state == "finished":
        return status
    return replace(status, state="paused" if status.state == "paused" else "interrupted", reason=reason)
