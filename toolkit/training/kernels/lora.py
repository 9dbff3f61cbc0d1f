"""A LoRA layer as one operation, whose thin products add into the frozen layer's result in place."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_ADAPTER = "default"
_ORIGIN = "recomputed_from"


def recomputable(result: Tensor, compute: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Note that `result` is cheap to compute from tensors that are kept anyway, so that no adapter keeps it."""
    setattr(result, _ORIGIN, (compute, [source.detach() for source in sources]))
    return result


def is_plain_lora(layer: Any) -> bool:
    kind = type(layer)
    return (
        kind is lora.Linear
        and type(layer.base_layer) in (nn.Linear, Conv1D)
        and not any(parameter.requires_grad for parameter in layer.base_layer.parameters())
        and not layer.lora_variant
        and layer.lora_B[_ADAPTER].bias is None
    )


def narrow_frozen_weights(model: nn.Module) -> None:
    """Hold in bf16 the adapted layers that lose nothing by it. `lora_forward` widens each as it multiplies by it."""
    weights = [layer.get_parameter("base_layer.weight") for layer in filter(is_plain_lora, model.modules())]
    # All are made before any is freed, so that they do not lie scattered through the space that is gained.
    for weight, narrow in zip(weights, [weight.data.bfloat16() for weight in weights], strict=True):
        if torch.equal(_as_type(narrow, weight.dtype), weight.data):
            weight.data = narrow


def _as_type(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """For immediate use: on a CPU the next call may overwrite it."""
    if weight.dtype == dtype or type(weight) is not Tensor or not weight.is_cpu:
        return weight.to(dtype)
    return _scratch(weight.numel(), dtype).as_strided(weight.shape, weight.stride()).copy_(weight)


@lru_cache(8)
def _scratch(size: int, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(size, dtype=dtype)


def lora_forward(layer: Any, values: Tensor) -> Tensor:
    base, kind = layer.base_layer, values.device.type
    dropped = layer.lora_dropout[_ADAPTER](values)
    return _Lora.apply(
        values,
        None if dropped is values else dropped,
        layer.lora_A[_ADAPTER].weight,
        layer.lora_B[_ADAPTER].weight,
        base.weight if isinstance(base, Conv1D) else base.weight.T,
        base.bias,
        0.0 if layer.disable_adapters or layer.merged else layer.scaling[_ADAPTER],
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else values.dtype,
    )


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scaling: float,
        dtype: torch.dtype,
    ) -> Tensor:
        rows = values.flatten(0, -2).to(dtype)
        adapted = rows if dropped is None else dropped.flatten(0, -2).to(dtype)
        down, up = down.to(dtype), up.to(dtype) * scaling
        thin = adapted @ down.T
        # Not a view of the product, which the model could not change in place.
        result = rows.new_empty(*values.shape[:-1], len(up))
        flat = torch.mm(thin, up.T, out=result.view(-1, len(up)))
        flat.addmm_(rows, _as_type(weight, dtype))
        if bias is not None:
            flat += bias
        ctx.compute, sources = getattr(values if dropped is None else dropped, _ORIGIN, (None, [adapted]))
        ctx.scaling, ctx.has_dropout = scaling, dropped is not None
        ctx.save_for_backward(thin, down, up, weight, *sources)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        thin, down, up, weight, *sources = ctx.saved_tensors
        shape, grad = (*grad.shape[:-1], -1), grad.flatten(0, -2)
        adapted = ctx.compute(*sources).flatten(0, -2).to(grad.dtype) if ctx.compute else sources[0]
        grad_up, grad_thin = (thin.T @ grad).T.contiguous().mul_(ctx.scaling), grad @ up
        grad_values = grad_dropped = None
        if ctx.needs_input_grad[0]:
            through_adapter, frozen = grad_thin @ down, _as_type(weight.T, grad.dtype)
            if ctx.has_dropout:
                grad_values, grad_dropped = (grad @ frozen).view(shape), through_adapter.view(shape)
            else:
                grad_values = through_adapter.addmm_(grad, frozen).view(shape)
        return grad_values, grad_dropped, grad_thin.T @ adapted, grad_up, None, None, None, None
