"""The next-token loss."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from toolkit.data.rows import UNTRAINED
from toolkit.training.batches import Batch


@dataclass(frozen=True)
class NextTokenLoss:
    """Runs the model's own head, so a bias, scale or soft cap is honoured, but only where there is a label."""

    head: nn.Module
    bf16: bool

    def logits(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """One row for each of `batch["labelled"]`."""
        input_ids, labelled = batch["input_ids"], batch["labelled"]

        def keep_labelled(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return (inputs[0].flatten(0, 1).index_select(0, labelled)[None], *inputs[1:])

        # Positions that restart keep examples apart only when there is neither an attention mask nor a cache.
        positions = {"position_ids": batch["position_ids"]} if "position_ids" in batch else {}
        with (
            self.head.register_forward_pre_hook(keep_labelled, prepend=True),
            torch.autocast(input_ids.device.type, torch.bfloat16, enabled=self.bf16),
        ):
            logits = model(input_ids=input_ids, use_cache=False, **positions).logits.flatten(0, 1)
        # A few models use the head's weight without calling the head.
        return logits if len(logits) == len(labelled) else logits.index_select(0, labelled)

    def __call__(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The sum over the batch's labels, in nats."""
        logits = self.logits(model, batch).float()
        return nn.functional.cross_entropy(logits, batch["targets"], ignore_index=UNTRAINED, reduction="sum")
