"""The scheduler's jobs that were given a run. Each has a file of its own, so that no job overwrites another's."""

from contextlib import suppress

from pydantic import BaseModel, Field, ValidationError

from toolkit.runs.folder import RunFolder
from toolkit.runs.record import read_record, timestamp

JOBS = "slurm-jobs"
"""The folder within a run. It is about launches, so it makes no run of an empty folder, and `--restart` leaves it."""

_PREFIX = "job-"


class JobRecord(BaseModel):
    id: str = Field(pattern=r"^\d+$")
    name: str | None
    """Tells this job from one that has its id on another cluster, or after the ids have wrapped around."""
    log: str | None
    recorded: str = Field(default_factory=timestamp)
    last_attempt: str | None
    """When the run's latest attempt had started. While it is the same, this job has not begun to train."""
    preparation: str | None = None
    """The job array that this job waits for."""


def record_job(
    folder: RunFolder, job_id: str, name: str | None, log: str | None, preparation: str | None = None
) -> None:
    job = JobRecord(id=job_id, name=name, log=log, last_attempt=last_attempt(folder), preparation=preparation)
    folder.write(f"{JOBS}/{_PREFIX}{job_id}.json", job.model_dump_json(indent=2).encode() + b"\n")


def read_jobs(folder: RunFolder) -> list[JobRecord]:
    """Oldest first."""
    jobs = []
    for name in folder.entries(JOBS):
        if name.startswith(_PREFIX) and name.endswith(".json"):
            with suppress(ValidationError):  # Records are written whole, so this is not one.
                jobs.append(JobRecord.model_validate_json(folder.read(f"{JOBS}/{name}") or b""))
    return sorted(jobs, key=lambda job: (job.recorded, int(job.id)))


def last_attempt(folder: RunFolder) -> str | None:
    record = read_record(folder)
    return record.attempts[-1].started if record and record.attempts else None


def stop_job(folder: RunFolder, job_id: str) -> None:
    """Unlike a request to pause, which one launch takes away, this holds for every later start of the job."""
    folder.write(f"{JOBS}/stopped-{job_id}", b"")


def is_stopped(folder: RunFolder, job_id: str) -> bool:
    return folder.read(f"{JOBS}/stopped-{job_id}") is not None
