"""Workarounds for bitsandbytes."""

from typing import Any


def avoid_cpu_inference_kernel(layer: Any) -> None:
    """On CPUs with AVX512-BF16 an evaluation repacks a 4-bit layer for inference, and its gradients are wrong after."""
    layer.support_avx512bf16_for_cpu = False
