"""Deciding after each step whether to log, evaluate, save or finish."""

import time
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.training.timetable import Timetable
from toolkit.training.world import World


class Cadence(TrainerCallback):
    def __init__(self, timetable: Timetable, world: World, expect_save: Callable[[], None]) -> None:
        self._expect_save = expect_save
        self._timetable = timetable
        self._world = world
        self._saved_at = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        table, step = self._timetable, state.global_step
        state.epoch = step / table.steps_per_epoch if table.steps_per_epoch else None
        is_last = step >= table.max_steps

        def is_due(period: int | None) -> bool:
            return period is not None and step % period == 0

        control.should_log = is_last or is_due(table.log_every) or (step == 1 and args.logging_first_step)
        control.should_evaluate = table.evaluates and (
            is_last or (is_due(table.evaluate_every) and step >= table.evaluate_from)
        )
        is_time = self._is_time_to_save()
        control.should_save = is_time or is_due(table.save_every) or is_due(table.retention.every_steps)
        control.should_training_stop |= is_last
        if not control.should_save and self._is_halfway_to_a_save(step):
            self._expect_save()

    def _is_halfway_to_a_save(self, step: int) -> bool:
        """Only to one that training would wait for, so a run that saves at its end alone holds no memory for it."""
        table = self._timetable
        if table.save_seconds is not None and time.monotonic() - self._saved_at >= table.save_seconds / 2:
            return True
        best_every = table.evaluate_every if table.saves_best else None
        periods = filter(None, (table.save_every, table.retention.every_steps, best_every))
        return any(0 < -step % period <= period / 2 and step + -step % period < table.max_steps for period in periods)

    def _is_time_to_save(self) -> bool:
        if self._timetable.save_seconds is None:
            return False
        is_time = self._world.highest(time.monotonic() - self._saved_at >= self._timetable.save_seconds)
        if is_time:
            self._saved_at = time.monotonic()
        return bool(is_time)
