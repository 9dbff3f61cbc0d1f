"""A progress bar on a terminal, and plain lines in a log file."""

import time
from datetime import timedelta
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.console import console, say


class Display(TrainerCallback):
    """Use it as a context manager, so that the terminal gets its cursor back after a failure too."""

    def __init__(self, *, plain: bool) -> None:
        self._bar = Progress(
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=plain or not console.is_interactive,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("")
        self._figures = ""
        self._first: tuple[int, float] | None = None

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._bar.update(self._task, total=state.max_steps, completed=state.global_step)
        self._bar.start()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Timed from the end of the first step, which may include compilation.
        self._first = self._first or (state.global_step, time.monotonic())
        self._bar.update(self._task, completed=state.global_step, description=self._describe(state))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        step = f"step {state.global_step}/{state.max_steps}"
        if "eval_loss" in logs:
            say(f"{step}  validation loss {logs['eval_loss']:.4f}")
            return
        self._figures = f"loss {logs['loss']:.4f}  {logs['tokens_per_second']:,.0f} tokens/s"
        if "mfu" in logs:
            self._figures += f"  {logs['mfu']:.0%} MFU"
        self._bar.update(self._task, description=self._describe(state))
        if self._bar.disable:
            say(f"{step}  {self._describe(state)}")

    def _describe(self, state: TrainerState) -> str:
        if self._first is None or state.global_step == self._first[0]:
            return self._figures
        seconds_per_step = (time.monotonic() - self._first[1]) / (state.global_step - self._first[0])
        left = timedelta(seconds=round(seconds_per_step * (state.max_steps - state.global_step)))
        return f"{self._figures}  {left} left"
