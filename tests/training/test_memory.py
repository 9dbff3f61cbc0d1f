import pytest
import torch
from transformers import TrainerCallback

from tests.support.runs import sft_recipe, train_here
from toolkit.errors import RunError


class Greedy(TrainerCallback):
    def on_step_begin(self, args, *_, **__):
        torch.empty(2**60, dtype=torch.uint8, device=args.device)


def test_out_of_memory_names_the_settings_that_would_help(tmp_path):
    with pytest.raises(RunError, match="out of memory") as failure:
        train_here(sft_recipe(tmp_path), "training.activation_checkpointing=true", callbacks=[Greedy()])
    remedy = failure.value.problems[0].remedy
    assert "training.per_device_train_batch_size=4" in remedy
    assert "model.quantization=nf4" in remedy
    assert "activation_checkpointing" not in remedy
