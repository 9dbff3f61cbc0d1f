"""Putting the trainer where the run's newest whole checkpoint left off."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.training.progress import Progress


class Resuming(TrainerCallback):
    """`restore` runs once the optimizer exists, and brings it, the model and `progress` to the checkpoint."""

    def __init__(self, restore: Callable[[], Progress], progress: Progress) -> None:
        self._restore = restore
        self._progress = progress

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, lr_scheduler: LRScheduler, **_: Any
    ) -> None:
        restored = self._restore()
        vars(self._progress).update(vars(restored))
        state.global_step = restored.step
        control.should_training_stop = restored.stopped_early or restored.step >= state.max_steps
        if restored.step == 0:
            return
        args.eval_on_start = False
        # A schedule is a function of the step alone, so there is nothing of it to load.
        lr_scheduler.last_epoch = restored.step - 1
        with warnings.catch_warnings(action="ignore"):  # torch suspects a step taken before the optimizer's first.
            lr_scheduler.step()
