"""Handing each step's logs to the recipe's trackers."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.recipe.schema import Recipe
from toolkit.runs.trackers import start_couriers
from toolkit.runs.trackers.courier import Courier
from toolkit.runs.writer import RunWriter
from toolkit.training.progress import Progress

FINISHED_SECONDS = 60.0
PAUSED_SECONDS = 20.0
"""Less, as a scheduler may be waiting, and the next launch sends whatever is missing."""


class Tracking(TrainerCallback):
    """A step's log and evaluation are sent together, so that a tracker has a step whole or not at all."""

    def __init__(self, writer: RunWriter, recipe: Recipe, progress: Progress) -> None:
        self._writer = writer
        self._recipe = recipe
        self._progress = progress
        self._couriers: list[Courier] = []
        self._entry: dict[str, Any] = {}
        self._is_finished = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        writer = self._writer
        self._couriers = start_couriers(self._recipe, writer.folder, writer.record.run_id, state.global_step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        self._entry |= {"step": state.global_step, **logs}

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._send()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_finished = state.global_step >= state.max_steps or self._progress.stopped_early

    def _send(self) -> None:
        if self._entry:
            for courier in self._couriers:
                courier.send(self._entry)
            self._entry = {}

    def close(self) -> None:
        self._send()
        for courier in self._couriers:
            courier.close(FINISHED_SECONDS if self._is_finished else PAUSED_SECONDS)
