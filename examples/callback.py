"""Pause a run as soon as its training loss is low enough.

python examples/callback.py [KEY=VALUE]...
"""

import sys
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

import toolkit


class PauseBelow(TrainerCallback):
    def __init__(self, loss: float) -> None:
        self._loss = loss

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, logs: dict, **_: Any) -> None:
        if logs.get("loss", self._loss) < self._loss:
            control.should_training_stop = True


if __name__ == "__main__":
    run = toolkit.train("demo", *sys.argv[1:], callbacks=[PauseBelow(6.0)])
    print(f"{run.state} at step {run.step}, with a loss of {run.loss:.2f}")
