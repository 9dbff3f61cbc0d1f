"""How far a run has come: all that a checkpoint holds besides tensors."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from toolkit.errors import RunError
from toolkit.training.monitoring.timing import Stopwatch
from toolkit.training.world import World

_MOST_UNSETTLED_STEPS = 10


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    """Spent from the first step on, over all launches, without the work that a crash has undone."""
    loss_since_log: float = 0.0
    labels_since_log: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False


class Meter:
    """Adds steps to `progress`. Losses stay on the device for a few steps, as reading one makes the host wait."""

    def __init__(self, progress: Progress, world: World) -> None:
        self.progress = progress
        self.stopwatch = Stopwatch(world)
        self._world = world
        self._losses: list[torch.Tensor] = []
        self._unsettled: list[tuple[list[torch.Tensor], torch.Tensor | float]] = []
        self._grad_norm = math.nan
        self._tokens_timed = 0
        self._timed_since = self._settled_at = time.perf_counter()

    def begin_step(self, labels: int, tokens: int) -> None:
        self.progress.labels_since_log += labels
        self.progress.tokens += tokens
        self._tokens_timed += tokens
        self.stopwatch.begin_step()

    def add_loss(self, summed_loss: torch.Tensor) -> None:
        self._losses.append(summed_loss.detach())
        self.stopwatch.end_forward()

    def end_step(self, grad_norm: torch.Tensor | float) -> None:
        self._unsettled.append((self._losses, grad_norm.full_tensor() if isinstance(grad_norm, DTensor) else grad_norm))
        self._losses = []
        self.progress.step += 1
        if len(self._unsettled) >= _MOST_UNSETTLED_STEPS:
            self.settle()

    def settle(self) -> None:
        """Bring `progress` up to date, and stop the run if any step has diverged."""
        if not self._unsettled:
            return
        # Added up on the host, since under XLA each new operation on the device is a compilation.
        losses = [sum(map(float, passes)) for passes, _ in self._unsettled]
        norms = [float(norm) for _, norm in self._unsettled]
        self._unsettled.clear()
        self.stopwatch.settle()
        now = time.perf_counter()
        self.progress.seconds += now - self._settled_at
        self._settled_at = now
        first = self.progress.step - len(losses) + 1
        for step, (loss, norm) in enumerate(zip(self._world.total(losses), norms, strict=True), first):
            check_finite(loss, "loss", step)
            check_finite(norm, "gradient of the loss", step)
            self.progress.loss_since_log += loss
        self._grad_norm = norms[-1]

    def report(self) -> dict[str, float]:
        """The figures since the last report."""
        self.settle()
        progress = self.progress
        figures = {
            "loss": progress.loss_since_log / progress.labels_since_log,
            "grad_norm": self._grad_norm,
            "tokens": progress.tokens,
            "tokens_per_second": round(self._tokens_timed / (time.perf_counter() - self._timed_since), 1),
            "elapsed_seconds": round(progress.seconds, 3),
        }
        progress.loss_since_log, progress.labels_since_log = 0.0, 0
        self.restart_clock()
        return figures

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Time that does not count against the training speed."""
        start = time.perf_counter()
        yield
        self._timed_since += time.perf_counter() - start

    def restart_clock(self) -> None:
        self._tokens_timed = 0
        self._timed_since = self._settled_at = time.perf_counter()


def check_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise RunError(
            f"step {step}",
            f"the {what} is not finite ({value}), so the run was stopped. Its checkpoints are from before that.",
            "Lower training.learning_rate, lengthen training.warmup_steps, or set training.max_grad_norm;"
            " then add --restart, or choose another output_dir.",
        )
