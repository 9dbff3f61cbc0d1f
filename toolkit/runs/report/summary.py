"""All that the page says of each run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.runs.access import reaching
from toolkit.runs.folder import RunFolder
from toolkit.runs.record import RECIPE, RunRecord
from toolkit.runs.report.columns import Log, read_log
from toolkit.runs.report.curves import STRETCHES, clocks_of, curves_of
from toolkit.runs.samples import Sample, read_samples
from toolkit.runs.status import Status, read_status, require_record


@dataclass(frozen=True)
class Summary:
    name: str
    status: Status
    record: RunRecord
    recipe: str
    samples: list[Sample]
    figures: dict[str, float]
    gpus: list[dict[str, Any]]
    warnings: list[tuple[int, str]]
    plot: dict[str, Any]
    """What the page's script draws."""


def summarise_runs(folders: Sequence[RunFolder]) -> list[Summary]:
    """A run that is given twice is shown once."""
    distinct = list({folder.path(): folder for folder in folders}.values())
    names = _short_names([folder.path() for folder in distinct])
    return [_summarise(folder, name) for folder, name in zip(distinct, names, strict=True)]


def _short_names(paths: list[str]) -> list[str]:
    """As many of each path's last parts as it takes to tell it from the others."""

    def ending(path: str, parts: int) -> str:
        return "/".join(path.split("/")[-parts:])

    def name(path: str) -> str:
        for parts in range(1, path.count("/") + 1):
            if [ending(other, parts) for other in paths].count(ending(path, parts)) == 1:
                return ending(path, parts)
        return path

    return [name(path) for path in paths]


def _summarise(folder: RunFolder, name: str) -> Summary:
    status = read_status(folder)
    with reaching(folder):
        record, log, samples = require_record(folder), read_log(folder), read_samples(folder)
        recipe = (folder.read(RECIPE) or b"").decode(errors="replace")
    saved = sorted({*record.saved_steps, *status.checkpoints})
    removed = [step for step in saved if step not in status.checkpoints]
    plot = {
        "name": name,
        "curves": curves_of(log),
        "clocks": clocks_of(log),
        "kept": status.checkpoints,
        "removed": removed[:: len(removed) // STRETCHES + 1],
        "restarts": [attempt.first_step for attempt in record.attempts[1:]],
    }
    return Summary(name, status, record, recipe, samples, _figures(log), log.gpu_means(), log.warnings(), plot)


def _figures(log: Log) -> dict[str, float]:
    figures = {}
    for key in ("loss", "tokens", "elapsed_seconds", "peak_memory_bytes"):
        if len(values := log.series(key)[1]):
            figures[key] = float(values.max() if key == "peak_memory_bytes" else values[-1])
    for key in ("tokens_per_second", "mfu"):
        if len(values := log.series(key)[1]):
            figures[key] = float(np.median(values))
    steps, values = log.series("eval_loss")
    if len(values):
        figures |= {"best_loss": float(values.min()), "best_step": float(steps[values.argmin()])}
    return figures
