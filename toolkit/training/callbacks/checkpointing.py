"""Saving when another callback asks for it, and at each new best step."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.training.checkpoint.saver import Saver
from toolkit.training.progress import Progress


class Checkpointing(TrainerCallback):
    def __init__(self, saver: Saver, progress: Progress, *, saves_best: bool) -> None:
        self._saver = saver
        self._progress = progress
        self._saves_best = saves_best
        self._only_as_best = False

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._only_as_best = False
        self._saver.raise_failure()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        is_saved_anyway = control.should_save or control.should_training_stop
        if self._saves_best and self._progress.best_step == state.global_step and not is_saved_anyway:
            control.should_save = self._only_as_best = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._saver.save(self._progress, only_as_best=self._only_as_best)
