"""What `check` finds: a plan, and all that is wrong. Plain data without torch, so that it can leave a container."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

from toolkit.errors import InputError, Problem, ToolkitError
from toolkit.planning.target import Target
from toolkit.recipe.load import LoadedRecipe
from toolkit.storage import without_secrets


@dataclass(frozen=True)
class Memory:
    """Bytes for the fullest device. The parts do not all peak together, so `peak` may be less than their sum."""

    parts: dict[str, int]
    peak: int
    host: int
    """What each device's process keeps in host memory besides."""


@dataclass(frozen=True)
class Length:
    steps: int
    steps_done: int
    tokens: int | None
    """Real tokens over all steps. None where the data could not be read."""
    epochs: float | None


@dataclass(frozen=True)
class Timing:
    """For the steps that are left."""

    seconds: float
    utilisation: float
    attempts: int | None


@dataclass(frozen=True)
class Plan:
    target: Target
    parameters: int
    trainable_parameters: int
    layout: str
    bf16: bool
    global_batch: int
    sequence_length: int
    micro_batch: int
    passes: int
    memory: Memory
    fits: bool | None
    """None where the device's memory is unknown."""
    checkpoint_bytes: int
    estimated: bool
    length: Length | None
    timing: Timing | None


@dataclass
class Findings:
    plan: Plan | None = None
    problems: list[Problem] = field(default_factory=list)
    misfit: Problem | None = None
    """The run is not expected to fit in memory. It stands apart, since an estimate can be overruled."""
    warnings: list[str] = field(default_factory=list)

    @property
    def errors(self) -> list[Problem]:
        return [*self.problems, *([self.misfit] if self.misfit else [])]

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """A failure ends the block and is noted, so that the checks after it still run."""
        try:
            yield
        except ToolkitError as error:
            self.problems += [problem for problem in error.problems if problem not in self.problems]

    def locate_in(self, loaded: LoadedRecipe) -> None:
        """Add the file and line to each problem whose place is a key of the recipe."""
        found, self.problems = self.problems, []
        with self.collecting(), loaded.locating():
            _raise(found)

    def raise_errors(self) -> None:
        _raise(self.errors)

    def as_json(self) -> dict[str, Any]:
        """Every key is always there, with null for what could not be worked out."""
        plan = self.plan
        length, timing, memory = (plan.length, plan.timing, plan.memory) if plan else (None, None, None)
        device = plan and plan.target.device
        return {
            "parameters": plan and plan.parameters,
            "trainable_parameters": plan and plan.trainable_parameters,
            "steps": length and length.steps,
            "steps_done": length and length.steps_done,
            "tokens": length and length.tokens,
            "estimated": plan.estimated if plan else True,
            "device": device and device.name,
            "devices": plan and plan.target.devices,
            "micro_batch": plan and plan.micro_batch,
            "accumulation": plan and plan.passes,
            "memory_per_device_bytes": memory and memory.peak,
            "memory_parts_bytes": memory and memory.parts,
            "host_memory_per_device_bytes": memory and memory.host,
            "fits": plan and plan.fits,
            "checkpoint_bytes": plan and plan.checkpoint_bytes,
            "seconds": timing and round(timing.seconds, 1),
            "device_hours": plan and timing and round(timing.seconds * plan.target.devices / 3600, 3),
            "assumed_utilisation": timing and timing.utilisation,
            "attempts": timing and timing.attempts,
            "errors": [asdict(Problem(*map(without_secrets, astuple(problem)))) for problem in self.errors],
            "warnings": list(map(without_secrets, self.warnings)),
        }


def _raise(problems: list[Problem]) -> None:
    if problems:
        raise InputError.of(problems)
