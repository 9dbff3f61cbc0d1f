"""AdamW whose every step is the same graph."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from toolkit.training.xla.chips import Chips
from toolkit.training.xla.grid import Spec

MOMENTS = ("exp_avg", "exp_avg_sq")


class StaticAdamW(torch.optim.Optimizer):
    """torch's arithmetic and state, with the numbers that change from step to step sent as one tensor.

    As Python numbers they are compiled into the graph whenever one is 0 or 1, as in warmup and once a bias correction
    has run out. torch's `capturable` mode divides by the learning rate, and gives NaN where that is 0.
    """

    def __init__(
        self, params: Iterable[Any], chips: Chips, specs: Mapping[torch.Tensor, Spec], **defaults: Any
    ) -> None:
        super().__init__(params, defaults)
        self._chips = chips
        self._specs = specs

    def create_state(self) -> None:
        """Before the first step, so that it is the same as the others and a checkpoint has somewhere to go."""
        for group in self.param_groups:
            for parameter in group["params"]:
                zeros, spec = torch.zeros(()).expand(parameter.shape), self._specs[parameter]
                moments = {key: self._chips.scatter(zeros.contiguous(), spec) for key in MOMENTS}
                self.state[parameter] = {"step": torch.tensor(0.0), **moments}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if not parameters:
                continue
            rate, (beta1, beta2) = group["lr"], group["betas"]
            step = int(self.state[parameters[0]]["step"]) + 1
            numbers = [1 - rate * group["weight_decay"], rate / (1 - beta1**step), (1 - beta2**step) ** 0.5]
            decay, size, correction = self._chips.copy(torch.tensor(numbers))
            for parameter in parameters:
                state, gradient = self.state[parameter], parameter.grad
                state["step"].fill_(step)
                mean = state["exp_avg"].mul_(beta1).add_(gradient, alpha=1 - beta1)
                square = state["exp_avg_sq"].mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
                parameter.mul_(decay).sub_(size * mean / (square.sqrt() / correction + group["eps"]))
                for tensor in (parameter, mean, square):
                    self._chips.mark(tensor, self._specs[parameter])
