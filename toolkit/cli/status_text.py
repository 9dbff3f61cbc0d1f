"""What `status` finds, in words."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import mean
from typing import Any

_MOST_GPUS = 16
_GPU_FIGURES = (
    ("utilization_percent", "{:3.0f}% busy", 1),
    ("power_watts", "{:3.0f} W", 1),
    ("temperature_celsius", "{:2.0f} C", 1),
    ("sm_clock_mhz", "{:4.0f} MHz", 1),
    ("memory_used_bytes", "{:4.1f} GiB", 2**30),
)


def describe(sight: Mapping[str, Any]) -> str:
    def shown(key: str, template: str) -> str | None:
        return None if sight[key] is None else template.format(sight[key], **sight)

    memory = sight["peak_memory_bytes"]
    rows = [
        ("state", _state(sight)),
        ("job", _joined(sight["job_id"], shown("queue_state", "({})"), separator=" ")),
        ("log", sight["log"]),
        ("step", shown("max_steps", "{step:,} of {:,}")),
        ("loss", shown("loss", "{:.4f}")),
        ("validation loss", shown("eval_loss", "{:.4f}")),
        ("best step", shown("best_step", "{}")),
        ("time", _joined(_duration(sight["elapsed_seconds"], "trained"), _duration(sight["seconds_left"], "left"))),
        (
            "speed",
            _joined(
                shown("tokens_per_second", "{:,.0f} tokens/s"),
                shown("mfu", "{:.0%} MFU"),
                shown("data_wait_fraction", "{:.0%} waiting for data"),
            ),
        ),
        ("peak memory", memory and f"{memory / 2**30:.1f} GiB"),
        ("checkpoints", ", ".join(map(str, sight["checkpoints"])) or "none"),
        ("parameters", shown("parameters", "{:,} ({trainable_parameters:,} trained)")),
        ("processes", shown("world_size", "{} ({strategy}, {precision})")),
        *_gpu_rows(sight["gpus"]),
        *(("warning", warning) for warning in sight["warnings"]),
    ]
    return "\n".join(f"{name:<17}{value}" for name, value in rows if value)


def describe_briefly(sight: Mapping[str, Any]) -> str:
    return _joined(
        _state(sight),
        sight["max_steps"] and f"step {sight['step']:,}/{sight['max_steps']:,}",
        sight["loss"] and f"loss {sight['loss']:.4f}",
        sight["eval_loss"] and f"validation loss {sight['eval_loss']:.4f}",
        sight["tokens_per_second"] and f"{sight['tokens_per_second']:,.0f} tokens/s",
        _duration(sight["seconds_left"], "left"),
        sight["gpus"] and f"GPUs {_gpu_figures(sight['gpus'])}",
        separator="  ",
    )


def _state(sight: Mapping[str, Any]) -> str:
    if sight["stalled_seconds"]:
        return f"{sight['state']}, but stalled: no step has ended for {sight['stalled_seconds'] // 60} min"
    return _joined(sight["state"], sight["reason"], separator=": ")


def _gpu_rows(gpus: Sequence[Mapping[str, Any]]) -> list[tuple[str, str]]:
    """Of many GPUs, the mean and those that are least busy."""
    rows = []
    if len(gpus) > _MOST_GPUS:
        rows.append((f"{len(gpus)} GPUs", f"{_gpu_figures(gpus)}  on average; the least busy:"))
        gpus = sorted(gpus, key=lambda gpu: gpu.get("utilization_percent", 100))[: _MOST_GPUS // 4]
    for gpu in gpus:
        place = _joined(gpu["host"], str(gpu.get("index", "")), separator=":")
        throttled = "throttled" if gpu.get("throttled_percent") else None
        rows.append((f"GPU of rank {gpu['rank']}", _joined(_gpu_figures([gpu]), place, throttled, separator="  ")))
    return rows


def _gpu_figures(gpus: Sequence[Mapping[str, Any]]) -> str:
    found = ((template, [gpu[key] / unit for gpu in gpus if key in gpu]) for key, template, unit in _GPU_FIGURES)
    return "  ".join(template.format(mean(values)) for template, values in found if values)


def _duration(seconds: float | None, what: str) -> str | None:
    return None if seconds is None else f"{timedelta(seconds=round(seconds))} {what}"


def _joined(*parts: Any, separator: str = ", ") -> str:
    return separator.join(filter(None, parts))
