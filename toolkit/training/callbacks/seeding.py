"""Dropout that repeats after a resume, with no random state to save."""

from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.models.seeds import seed_for


class Seeding(TrainerCallback):
    def __init__(self, data_rank: int) -> None:
        self._data_rank = data_rank

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        seed = seed_for(args.seed, "step", state.global_step, self._data_rank)
        # torch.manual_seed would also queue a call for each kind of device that is not in use, at every step.
        torch.default_generator.manual_seed(seed)
        if args.device.type == "cuda":
            torch.cuda.manual_seed(seed)
