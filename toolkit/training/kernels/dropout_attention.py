"""Causal attention with dropout on a CPU, where torch's fused kernel has none.

Its fallback computes every score, the hidden half too, and draws a random number for each on one thread.
"""

import math

import torch
from torch import Tensor

from toolkit.training.kernels.dropout import draw_kept

_QUERIES_AT_ONCE = 128


def attend_with_dropout(
    query: Tensor, key: Tensor, value: Tensor, scale: float, rate: float, window: int | None
) -> Tensor:
    """All are rows x heads x tokens x features. Each block of queries meets only the keys up to its own."""
    rows, heads = query.shape[:2]
    if (groups := heads // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    query, key, value = (each.flatten(0, 1) for each in (query, key, value))
    outputs, end = [], 0
    for queries in query.split(_QUERIES_AT_ONCE, 1):
        start, end = end, end + queries.shape[1]
        first = max(start - window + 1, 0) if window else 0
        distance = torch.arange(start, end)[:, None] - torch.arange(first, end)
        hidden = (distance < 0) | (distance >= (window or end))
        mask = torch.zeros(hidden.shape, dtype=query.dtype).masked_fill_(hidden, -math.inf)
        chances = torch.baddbmm(mask, queries, key[:, first:end].mT, alpha=scale).softmax(-1)
        outputs.append((chances * draw_kept(chances, rate)) @ value[:, first:end])
    return (torch.cat(outputs, 1) * (1 / (1 - rate) if rate < 1 else 0)).unflatten(0, (rows, heads))
