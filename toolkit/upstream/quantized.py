"""Workarounds for bitsandbytes."""

from typing import Any

import torch

# What 4-bit weights are packed into. FSDP in torch 2.9 shards only floating-point types. In bf16 some groups of four
# weights read as NaN, and on a GPU FSDP's `_foreach_copy_` passes them through fp32, which makes them all the same NaN.
PACKED_TYPE = torch.float32


def avoid_cpu_inference_kernel(layer: Any) -> None:
    """On CPUs with AVX512-BF16 an evaluation repacks a 4-bit layer for inference, and its gradients are wrong after."""
    layer.support_avx512bf16_for_cpu = False
