"""How a run is doing, beyond its state: its speed, its GPUs, its warnings, and whether it has stalled."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from toolkit.runs.access import reaching
from toolkit.runs.folder import RunFolder
from toolkit.runs.lease import read_holder
from toolkit.runs.metrics import newest_first
from toolkit.runs.record import RunRecord, read_record

_RECENT_BYTES = 250_000
_MOST_WARNINGS = 3


@dataclass(frozen=True)
class Health:
    tokens_per_second: float | None = None
    mfu: float | None = None
    peak_memory_bytes: int | None = None
    data_wait_fraction: float | None = None
    elapsed_seconds: float | None = None
    seconds_left: int | None = None
    stalled_seconds: int | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def stalled_seconds(record: RunRecord) -> int | None:
    """The time since the last step, if the next one is overdue."""
    if (stepped_at := record.stepped_at) is None:
        return None
    waited = time.time() - stepped_at
    return round(waited) if waited > record.stalled_after else None


def read_health(folder: RunFolder, *, is_running: bool) -> Health:
    """From the end of the log alone."""
    with reaching(folder):
        if (record := read_record(folder)) is None:
            return Health()
        holder = read_holder(folder) if is_running else None
        logs = [entry for entry in _recent(folder) if "loss" in entry]
    # A launch that is still loading has not yet replaced the record that the one before it left.
    is_training = holder is not None and record.stepped_at is not None and holder.claimed <= record.stepped_at
    latest = logs[0] if logs else {}
    first_step = record.attempts[-1].first_step if record.attempts else 0
    launch = [entry for entry in logs if entry["step"] > first_step]
    return Health(
        tokens_per_second=latest.get("tokens_per_second"),
        mfu=latest.get("mfu"),
        peak_memory_bytes=latest.get("peak_memory_bytes"),
        data_wait_fraction=latest.get("data_wait_fraction"),
        elapsed_seconds=latest.get("elapsed_seconds"),
        seconds_left=_seconds_left(launch, record.max_steps) if is_training else None,
        stalled_seconds=stalled_seconds(record) if is_training else None,
        gpus=next((entry["gpus"] for entry in launch if "gpus" in entry), []),
        warnings=[warning for entry in reversed(launch) for warning in entry.get("warnings", ())][-_MOST_WARNINGS:],
    )


def _recent(folder: RunFolder) -> Iterator[dict[str, Any]]:
    size = 0
    for entry, end in newest_first(folder):
        size = size or end
        if size - end > _RECENT_BYTES:
            return
        yield entry


def _seconds_left(newest_logs: list[dict[str, Any]], max_steps: int) -> int | None:
    timed = [(entry["step"], entry["elapsed_seconds"]) for entry in newest_logs if "elapsed_seconds" in entry]
    if len(timed) < 2:
        return None
    (step, seconds), (earlier_step, earlier_seconds) = timed[0], timed[-1]
    return round((max_steps - step) * (seconds - earlier_seconds) / (step - earlier_step))
