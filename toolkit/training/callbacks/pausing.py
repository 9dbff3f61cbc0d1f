"""Pausing: any rank may wish to, and all agree on one step at which they save and stop."""

import time
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.training.limits import OUTSIDE_REASONS, Limits
from toolkit.training.world import World

# The last that applies is given, so that a job is not requeued when the user, too, wanted it to end.
_REASONS = (None, *OUTSIDE_REASONS, "--stop-at-step was reached", "--time-limit was near", "a stop was requested")
_EXIT_SECONDS = 3.0


class Pausing(TrainerCallback):
    def __init__(
        self, limits: Limits, world: World, is_requested: Callable[[], bool], save_seconds: Callable[[], float]
    ) -> None:
        self.reason: str | None = None
        self._limits = limits
        self._world = world
        self._is_requested = is_requested
        self._save_seconds = save_seconds
        self._last_step_ended: float | None = None
        self._longest_step = 0.0

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._decide(state, control, is_time_short=False)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._decide(state, control, is_time_short=self._is_time_short())

    def _decide(self, state: TrainerState, control: TrainerControl, *, is_time_short: bool) -> None:
        wishes = (
            True,
            self._limits.signalled.is_set(),
            self._world.rank == 0 and self._limits.warning is not None and self._limits.warning.exists(),
            state.global_step >= (self._limits.stop_at_step or state.max_steps),
            is_time_short,
            self._is_requested(),
        )
        self.reason = _REASONS[self._world.highest(max(index for index, wish in enumerate(wishes) if wish))]
        control.should_training_stop |= self.reason is not None

    def _is_time_short(self) -> bool:
        """Whether one more step, an evaluation, the save in flight and a last save might not all fit."""
        now = time.monotonic()
        if self._last_step_ended is not None:
            self._longest_step = max(self._longest_step, now - self._last_step_ended)
        self._last_step_ended = now
        needed = 2 * (self._longest_step + self._save_seconds()) + _EXIT_SECONDS
        return self._limits.deadline is not None and now + needed >= self._limits.deadline
