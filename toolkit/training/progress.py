"""How far a run has come: all that a checkpoint holds besides tensors."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from toolkit.errors import RunError
from toolkit.training.world import World

_MOST_UNSETTLED_STEPS = 10


@dataclass
class Progress:
    step: int = 0
    tokens: int = 0
    loss_since_log: float = 0.0
    labels_since_log: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    stopped_early: bool = False


class Meter:
    """Adds steps to `progress`. Losses stay on the device for a few steps, as reading one makes the host wait."""

    def __init__(self, progress: Progress, world: World) -> None:
        self._progress = progress
        self._world = world
        self._losses: list[torch.Tensor] = []
        self._unsettled: list[torch.Tensor] = []
        self._grad_norm = math.nan
        self._tokens_timed = 0
        self._timed_since = time.perf_counter()

    def begin_step(self, labels: int, tokens: int) -> None:
        self._progress.labels_since_log += labels
        self._progress.tokens += tokens
        self._tokens_timed += tokens

    def add_loss(self, summed_loss: torch.Tensor) -> None:
        self._losses.append(summed_loss.detach())

    def end_step(self, grad_norm: torch.Tensor | float) -> None:
        loss = torch.stack(self._losses).double().sum()
        self._losses.clear()
        norm = grad_norm.full_tensor() if isinstance(grad_norm, DTensor) else torch.as_tensor(grad_norm)
        self._unsettled.append(torch.stack([loss, norm.to(loss)]))
        self._progress.step += 1
        if len(self._unsettled) >= _MOST_UNSETTLED_STEPS:
            self.settle()

    def settle(self) -> None:
        """Bring `progress` up to date, and stop the run if any step has diverged."""
        if not self._unsettled:
            return
        losses, norms = torch.stack(self._unsettled).T.tolist()
        self._unsettled.clear()
        first = self._progress.step - len(losses) + 1
        for step, (loss, norm) in enumerate(zip(self._world.total(losses), norms, strict=True), first):
            check_finite(loss, "loss", step)
            check_finite(norm, "gradient of the loss", step)
            self._progress.loss_since_log += loss
        self._grad_norm = norms[-1]

    def report(self) -> dict[str, float]:
        """The figures since the last report."""
        self.settle()
        progress = self._progress
        figures = {
            "loss": progress.loss_since_log / progress.labels_since_log,
            "grad_norm": self._grad_norm,
            "tokens": progress.tokens,
            "tokens_per_second": round(self._tokens_timed / (time.perf_counter() - self._timed_since), 1),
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
        self._tokens_timed, self._timed_since = 0, time.perf_counter()


def check_finite(value: float, what: str, step: int) -> None:
    if not math.isfinite(value):
        raise RunError(
            f"step {step}",
            f"the {what} is not finite ({value}), so the run was stopped. Its checkpoints are from before that.",
            "Lower training.learning_rate, lengthen training.warmup_steps, or set training.max_grad_norm;"
            " then add --restart, or choose another output_dir.",
        )
