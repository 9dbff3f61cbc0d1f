"""Where gradients are kept, when FSDP reduces them, and clipping."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

_MOST_UNSHARDED_BYTES = 2 << 30


def holds_whole_gradients(trainable_parameters: int, *, offload: bool) -> bool:
    """Whether FSDP reduces once a step, for which each process keeps all gradients in fp32 between its passes."""
    return not offload and 4 * trainable_parameters <= _MOST_UNSHARDED_BYTES


def set_reduction(model: FSDPModule, is_last_pass: bool, *, holds_whole: bool) -> None:
    """Reducing among replicas can always wait, since by then the gradients are sharded."""
    if holds_whole:
        model.set_requires_gradient_sync(is_last_pass)
    else:
        model.set_requires_all_reduce(is_last_pass)


class StandingGradients:
    """The same tensors in every step. An adapter's many small ones would split the heap's free space anew each time."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._gradients = {each: torch.zeros_like(each) for each in parameters if each.requires_grad}

    def __call__(self, is_last_pass: bool) -> None:
        for parameter, gradient in self._gradients.items():
            if parameter.grad is None:
                parameter.grad = gradient.zero_()


def clip_whole_gradients(parameters: Sequence[nn.Parameter], limit: float) -> Tensor:
    """Returns their norm before clipping. A limit of 0 only measures."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if gradients[0].is_cpu:
        # Several times as fast as torch's norm, and more exact.
        flat = (gradient.reshape(-1) for gradient in gradients)
        norm = torch.stack([values.dot(values) for values in flat]).sum().sqrt()
    else:
        norm = nn.utils.get_total_norm(gradients)
    # Only on a CPU is it free to look whether there is anything to do.
    if limit and (not norm.is_cpu or norm > limit):
        nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=True)
    return norm
