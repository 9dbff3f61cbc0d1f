"""Putting the fused loss in the place of a model's head."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from toolkit.training.kernels.cross_entropy import linear_cross_entropy

# A soft cap leaves the first as it is, and turns the second into the cap.
_TINY, _HUGE = 2.0**-20, 2.0**40


@dataclass(frozen=True)
class FusedHead:
    """The loss is computed within the call of `layer` and returned by `root`, where every strategy expects it.

    So the weight is whole when it is read, and DDP, FSDP and ZeRO find the tensor that the backward pass starts from.
    """

    root: nn.Module
    layer: nn.Module
    scale: float
    cap: float | None
    compiled: bool

    @contextmanager
    def returning_loss(self, targets: Tensor, dtype: torch.dtype) -> Iterator[None]:
        found: list[Tensor] = []

        def forward(hidden: Tensor) -> Tensor:
            hidden, (weight, bias) = hidden.flatten(0, -2), _weight_and_bias(self.layer)
            if self.scale != 1:
                hidden, bias = hidden * self.scale, None if bias is None else bias * self.scale
            loss = linear_cross_entropy(
                hidden, weight, bias, targets, dtype=dtype, cap=self.cap, compiled=self.compiled
            )
            return loss.view(1, 1, 1)

        def set_aside(layer: nn.Module, inputs: Any, loss: Tensor) -> Tensor:
            found.append(loss)
            return loss.detach().clone()  # The model goes on to scale or cap what it takes for logits.

        self.layer.forward = forward
        try:
            with (
                self.layer.register_forward_hook(set_aside),
                self.root.register_forward_hook(lambda *_: found.pop().sum(), prepend=True),
            ):
                yield
        finally:
            del self.layer.forward


def linear_layer(head: nn.Module) -> nn.Module | None:
    """The module that does the head's work, if that is a single matrix product."""
    if isinstance(head, ModulesToSaveWrapper):
        head = head.modules_to_save[head.active_adapters[0]]
    if isinstance(head, TrainableTokensWrapper):
        return head.token_adapter if type(head.token_adapter.base_layer) is nn.Linear else None
    return head if type(head) is nn.Linear else None


def _weight_and_bias(layer: Any) -> tuple[Tensor, Tensor | None]:
    if isinstance(layer, TrainableTokensLayer):
        return layer.get_merged_weights(layer.active_adapters), layer.base_layer.bias
    return layer.weight, layer.bias


def measure_scale_and_cap(layer: nn.Module, logits_of_two: Callable[[], Tensor]) -> tuple[float, float | None] | None:
    """What the model does to its head's output, or None if that is anything but a scale and a soft cap.

    Each architecture has its own names for these, so the model is handed known values in the place of that output.
    """
    given: list[Tensor] = []

    def substitute(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        values = torch.linspace(-40, 40, output.numel(), device=output.device)
        values[0], values[-1] = _TINY, _HUGE
        given.append(values)
        return values.view(output.shape).clone()

    with layer.register_forward_hook(substitute):
        seen = logits_of_two().flatten().float()
    if len(given) != 1 or given[0].shape != seen.shape:
        return None
    scale, largest = float(seen[0]) / _TINY, float(seen[-1])
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    cap = largest if largest < scale * _HUGE / 2 else None
    expected = given[0] * scale if cap is None else cap * torch.tanh(given[0] * scale / cap)
    return (scale, cap) if torch.allclose(seen, expected, rtol=1e-5, atol=1e-5) else None
