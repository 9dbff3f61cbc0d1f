"""A plan as text for people, and how a command shows what `check` has found. No torch."""

import json
from collections.abc import Iterator

from toolkit.console import warn
from toolkit.planning.findings import Findings, Length, Plan, Timing
from toolkit.storage import without_secrets

_LABEL_WIDTH = 13


def show(findings: Findings, *, as_json: bool = False) -> None:
    """The plan goes to standard output. The errors are left to `Findings.raise_errors`."""
    if as_json:
        print(json.dumps(findings.as_json()))
    elif findings.plan:
        print(describe(findings.plan), flush=True)
    for warning in findings.warnings:
        warn(without_secrets(warning))


def describe(plan: Plan) -> str:
    return "\n".join(f"{label:{_LABEL_WIDTH}}{text}" for label, text in _lines(plan))


def in_bytes(size: float) -> str:
    """In the powers of 1024 that GPUs are sold in: an 80 GB card holds 80 GiB."""
    power = next(power for power in (4, 3, 2, 1) if abs(size) >= 1024**power or power == 1)
    return f"{size / 1024**power:,.1f} {' KMGT'[power]}iB"


def in_time(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{max(seconds, 2):.0f} seconds"


def _lines(plan: Plan) -> Iterator[tuple[str, str]]:
    target = plan.target
    frozen = plan.parameters - plan.trainable_parameters
    yield (
        "Parameters",
        f"{plan.parameters:,}" + f": {frozen:,} frozen, {plan.trainable_parameters:,} trained" * bool(frozen),
    )
    nodes = f" on {target.nodes} nodes" * (target.nodes > 1)
    yield "Hardware", f"{target}{nodes}; {plan.layout}, {'bf16' if plan.bf16 else 'fp32'}"
    rows = f"{plan.global_batch:,} x {plan.sequence_length:,} tokens"
    yield "Batch", f"{rows}; micro-batch {plan.micro_batch}, accumulation {plan.passes}"
    if plan.length:
        yield from _length(plan.length, plan.estimated)
    yield from _memory(plan)
    yield "Checkpoint", in_bytes(plan.checkpoint_bytes)
    if plan.timing:
        yield from _timing(plan.timing, plan)


def _length(length: Length, estimated: bool) -> Iterator[tuple[str, str]]:
    epochs = f" (epochs: {round(length.epochs, 3):,g})" if length.epochs else ""
    done = f", of which {length.steps_done:,} are done" * bool(length.steps_done)
    yield "Steps", f"{length.steps:,}{epochs}{done}"
    if length.tokens is not None:
        yield "Tokens", f"{length.tokens:,}" + " (from a sample; `toolkit prepare` makes the counts exact)" * estimated


def _memory(plan: Plan) -> Iterator[tuple[str, str]]:
    memory, device = plan.memory, plan.target.device
    verdict = ""
    if device:
        verdict = f" of {in_bytes(device.memory)}: {'fits' if plan.fits else 'does not fit'}"
    label = "estimated" if plan.target.kind == "cpu" else f"estimated, not measured on a {plan.target.kind.upper()}"
    yield "Memory", f"{in_bytes(memory.peak)} per device{verdict} ({label})"
    parts = memory.parts | {"never held at once": memory.peak - sum(memory.parts.values())}
    yield from (("", f"  {name:20}{in_bytes(size):>12}") for name, size in parts.items() if size)
    if memory.host:
        yield "Host memory", f"{in_bytes(memory.host * plan.target.per_node)} per node"


def _timing(timing: Timing, plan: Plan) -> Iterator[tuple[str, str]]:
    target = plan.target
    hours = timing.seconds * target.devices / 3600
    cost = f", {hours:,.{0 if hours >= 100 else 1 if hours >= 1 else 2}f} {target.kind.upper()}-hours"
    assumption = f"assuming {timing.utilisation:.0%} of peak FLOP/s"
    yield "Time", f"about {in_time(timing.seconds)}{cost * (target.kind != 'cpu')} (estimated, {assumption})"
    if timing.attempts and target.time_limit:
        yield "Attempts", f"{timing.attempts:,} of at most {in_time(target.time_limit)}"
