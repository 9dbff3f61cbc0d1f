"""Following the lowest validation loss, and finishing when it stops falling."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.training.progress import Progress


class BestStep(TrainerCallback):
    def __init__(self, progress: Progress, patience: int | None) -> None:
        self._progress = progress
        self._patience = patience

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        progress = self._progress
        if state.global_step == 0:
            return
        if progress.best_loss is None or metrics["eval_loss"] < progress.best_loss:
            progress.best_step, progress.best_loss = state.global_step, metrics["eval_loss"]
            progress.evaluations_since_best = 0
            return
        progress.evaluations_since_best += 1
        if self._patience and progress.evaluations_since_best >= self._patience and progress.step < state.max_steps:
            progress.stopped_early = control.should_training_stop = True
