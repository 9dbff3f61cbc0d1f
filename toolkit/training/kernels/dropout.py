"""Dropout for a CPU, where torch draws a whole random number for each value, on one thread."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 1 << 16


def draw_kept(like: Tensor, rate: float) -> Tensor:
    """Ones and zeros in bytes, from 16 random bits each. They follow torch's seed, so recomputation repeats them."""
    count = like.numel()
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy((bits >= round(rate * _LEVELS)).view(np.uint8)).view(like.shape)


def dropout_forward(layer: nn.Dropout, values: Tensor) -> Tensor:
    if not (layer.training and 0 < layer.p < 1):
        return nn.Dropout.forward(layer, values)
    return (values * draw_kept(values, layer.p)).mul_(1 / (1 - layer.p))
