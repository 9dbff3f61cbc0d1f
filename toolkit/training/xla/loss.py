"""The next-token loss with static shapes: every position gets logits, and the mask is made on the chips."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from toolkit.data.rows import UNTRAINED
from toolkit.errors import InputError
from toolkit.runs.patience import describe
from toolkit.training.batches import Batch
from toolkit.training.xla.chips import Chips
from toolkit.training.xla.grid import TENSOR

# Of the size of the logits. Another way of masking changes them by far more than rounding does, even in bf16.
_TOLERANCE = 0.02


def attention_mask(position_ids: torch.Tensor, config: PreTrainedConfig) -> Any:
    """Causal, within each example. transformers' own reads the positions back, which waits for the device."""
    index = torch.arange(position_ids.shape[1], device=position_ids.device)
    distance = index[:, None] - index
    # An example reaches back from a token as far as that token's position.
    is_seen = (distance >= 0) & (distance <= position_ids[:, None, :, None])

    def additive(seen: torch.Tensor) -> torch.Tensor:
        return (~seen).float() * (torch.finfo(torch.bfloat16).min / 2)

    text = config.get_text_config()
    if not (window := getattr(text, "sliding_window", None)):
        return additive(is_seen)
    sliding = additive(is_seen & (distance < window))
    if getattr(text, "layer_types", None):
        return {"full_attention": additive(is_seen), "sliding_attention": sliding}
    return sliding


@dataclass(frozen=True)
class StaticLoss:
    head: nn.Module
    bf16: bool
    chips: Chips
    config: PreTrainedConfig

    def _forward(self, model: nn.Module, **inputs: Any) -> torch.Tensor:
        with torch.autocast("xla", torch.bfloat16, enabled=self.bf16):
            return model(**inputs, use_cache=False).logits

    def _masked(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        input_ids, positions = batch["input_ids"], batch.get("position_ids")
        if positions is None:
            positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
        mask = attention_mask(positions, self.config)
        return self._forward(model, input_ids=input_ids, position_ids=positions, attention_mask=mask)

    def logits(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """For the probes: one row for each of `batch["labelled"]`, on the host, so that comparing compiles nothing."""
        return self._masked(model, batch).cpu().flatten(0, 1)[batch["labelled"].cpu()]

    def __call__(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """The sum over the labels of all hosts, in nats."""
        logits = self.chips.steer(self._masked(model, batch), last=(TENSOR,)).float()
        targets = batch["targets"].flatten()
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets, ignore_index=UNTRAINED, reduction="sum")

    @torch.no_grad()
    def check_mask(self, model: nn.Module, input_ids: torch.Tensor) -> None:
        """The result is used without our mask, so the model must do the same with it as with its own."""
        model.eval()
        remedy = "Train this architecture on GPUs; an encoder such as BERT needs model.config.is_decoder: true."
        input_ids = input_ids.to(self.chips.device)
        try:
            ours = self._masked(model, {"input_ids": input_ids}).cpu().float()
            own = self._forward(model, input_ids=input_ids).cpu().float()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError("model", f"this model fails under XLA: {describe(error)}", remedy) from error
        if torch.dist(ours, own) > _TOLERANCE * own.norm():
            raise InputError("model", "this model does not attend as a causal mask says, which XLA needs.", remedy)
