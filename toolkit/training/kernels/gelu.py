"""GPT-2's GELU, which transformers spells out in eight operations.

On a CPU torch's kernel is slow too, for its tanh. The same function is x * sigmoid(a x + b x^3).
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

_A = 2 * math.sqrt(2 / math.pi)
_B = 0.044715 * _A
_VALUES_IN_CACHE = 1 << 16


def gelu_forward(_: nn.Module, values: Tensor) -> Tensor:
    if values.is_cpu and torch.compiler.is_compiling():
        return values * torch.sigmoid(values * (_A + _B * values * values))
    if values.is_cpu and values.dtype == torch.float32 and values.requires_grad:
        return _Gelu.apply(values.contiguous())
    return nn.functional.gelu(values, approximate="tanh")


class _Gelu(torch.autograd.Function):
    """Keeps the slope instead of the input, computed while the sigmoid is still in the cache."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        results, slopes = torch.empty_like(values), torch.empty_like(values)
        a, one, size = values.new_full((), _A), values.new_ones(()), _VALUES_IN_CACHE * torch.get_num_threads()
        for x, result, slope in zip(*(each.view(-1).split(size) for each in (values, results, slopes)), strict=True):
            gate = torch.addcmul(a, x, x, value=_B).mul_(x).sigmoid_()
            torch.mul(x, gate, out=result)
            torch.addcmul(a, x, x, value=3 * _B, out=slope).mul_(result).lerp_(one, gate)
        ctx.save_for_backward(slopes)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]
