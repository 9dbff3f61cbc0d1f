"""The charts, and a log's curves with few enough points for a page."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from toolkit.runs.report.columns import Array, Log

STRETCHES = 600
"""About a chart's width in pixels. A long curve keeps two points of each stretch."""


@dataclass(frozen=True)
class Chart:
    key: str
    title: str
    unit: str = ""
    scale: float = 1
    extreme: str | None = None
    """For a figure of each GPU: `min` or `max`, whichever shows the one in trouble."""


LOSS = Chart("loss", "Loss", "nats per token")
VALIDATION_LOSS = Chart("eval_loss", "Validation loss")
SECTIONS = {
    "Training": (
        Chart("learning_rate", "Learning rate"),
        Chart("grad_norm", "Gradient norm", "before clipping"),
        Chart("tokens_per_second", "Throughput", "tokens/s"),
    ),
    "Hardware": (
        Chart("flops_per_second", "Model arithmetic", "FLOP/s"),
        Chart("mfu", "Model FLOPs utilisation", "%", 100),
        Chart("peak_memory_bytes", "Peak memory", "GiB", 2**-30),
        Chart("data_wait_fraction", "Waiting for data", "% of the time", 100),
        Chart("utilization_percent", "GPU utilisation", "%", extreme="min"),
        Chart("power_watts", "GPU power", "W", extreme="min"),
        Chart("temperature_celsius", "GPU temperature", "°C", extreme="max"),
        Chart("sm_clock_mhz", "GPU clock", "MHz", extreme="min"),
        Chart("memory_used_bytes", "GPU memory in use", "GiB", 2**-30, "max"),
    ),
}


def curves_of(log: Log) -> dict[str, list[dict[str, Any]]]:
    """For each chart's key, the lines to draw in it. A line's `kind` tells the page how."""
    charts = (LOSS, VALIDATION_LOSS, *(chart for charts in SECTIONS.values() for chart in charts))
    curves = {chart.key: _lines(log, chart) for chart in charts}
    return {key: lines for key, lines in curves.items() if lines}


def _lines(log: Log, chart: Chart) -> list[dict[str, Any]]:
    def line(kind: str, steps: Array, values: Array) -> dict[str, Any]:
        return {"kind": kind, "steps": steps.astype(int).tolist(), "values": _rounded(values * chart.scale)}

    steps, values = log.gpu_series(chart.key, "mean") if chart.extreme else log.series(chart.key)
    if not len(steps):
        return []
    if chart is VALIDATION_LOSS:
        return [line("validation", *_thinned(steps, values))]
    if chart.extreme:
        extreme = line(chart.extreme, *_thinned(*log.gpu_series(chart.key, chart.extreme)))
        return [extreme, line("main", *_averaged(steps, values))]
    if len(steps) <= 2 * STRETCHES:
        return [line("main", steps, values)]
    return [line("range", *_thinned(steps, values)), line("main", *_averaged(steps, values))]


def _bounds(count: int) -> list[int]:
    return np.linspace(0, count, STRETCHES + 1).astype(int).tolist()


def _thinned(steps: Array, values: Array) -> tuple[Array, Array]:
    """The ends, and the lowest and highest point of each stretch, so that no spike is lost."""
    if len(steps) <= 2 * STRETCHES:
        return steps, values
    kept = {0, len(steps) - 1}
    for start, end in pairwise(_bounds(len(steps))):
        kept |= {start + int(values[start:end].argmin()), start + int(values[start:end].argmax())}
    return steps[sorted(kept)], values[sorted(kept)]


def _averaged(steps: Array, values: Array) -> tuple[Array, Array]:
    if len(steps) <= 2 * STRETCHES:
        return steps, values
    bounds = _bounds(len(steps))
    return np.add.reduceat(steps, bounds[:-1]) / np.diff(bounds), np.add.reduceat(values, bounds[:-1]) / np.diff(bounds)


def clocks_of(log: Log) -> dict[str, dict[str, list[float]]]:
    """Tokens and seconds by step, between which the page interpolates. Older logs have no seconds."""
    clocks = {}
    for axis, key in (("tokens", "tokens"), ("time", "elapsed_seconds")):
        steps, values = _thinned(*log.series(key))
        if len(steps):
            clocks[axis] = {"steps": [0, *steps.astype(int).tolist()], "values": [0, *values.tolist()]}
    return clocks


def _rounded(values: Array) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
