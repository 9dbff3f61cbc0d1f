"""Writing each log and evaluation to the run folder."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.recipe.dump import dump_recipe
from toolkit.recipe.schema import Recipe
from toolkit.runs.record import RunRecord
from toolkit.runs.writer import RunWriter
from toolkit.training.progress import Progress


class Recording(TrainerCallback):
    def __init__(self, writer: RunWriter, record: RunRecord, recipe: Recipe, progress: Progress) -> None:
        self._writer = writer
        self._record = record
        self._recipe = recipe
        self._progress = progress

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._writer.begin(self._record, dump_recipe(self._recipe), state.global_step, self._progress.best_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._writer.advance(state.global_step)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, Any], **_: Any
    ) -> None:
        epoch = {"epoch": round(state.epoch, 4)} if state.epoch else {}
        self._writer.log({"step": state.global_step, **logs, **epoch})
