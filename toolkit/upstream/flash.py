"""torch's FlashAttention over examples of different lengths. Its tests are marked `gpu`.

The public `varlen_attn` wraps the same operator, but has no dropout, and torch 2.9 lacks it.
"""

import torch
from torch import Tensor

# Beyond this size some Ampere and Ada cards have no backward kernel.
_LARGEST_HEAD = 192


def supports_ragged(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype == torch.bfloat16
        and size == value.shape[-1] <= _LARGEST_HEAD
        and size % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.backends.cuda.flash_sdp_enabled()
    )


def attend_ragged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    boundaries: Tensor,
    longest: int,
    scale: float,
    dropout: float,
    window: int | None,
) -> Tensor:
    """Causal. Tensors are tokens x heads x features, and `boundaries` holds 0 and each example's end, in int32."""
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in (query, key, value))
    output, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, boundaries, boundaries, longest, longest, dropout, True, False, scale=scale, **sides
    )
    return output
