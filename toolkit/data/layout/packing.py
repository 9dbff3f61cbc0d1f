"""Which tokens share a row."""

from bisect import bisect_right
from collections import Counter

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """First-fit decreasing: the examples' indices, row after row, and how many of them each row holds.

    A row is planned from the counts of lengths alone and repeated as often as they allow, so the
    work in Python grows with the number of different lengths and not with the number of examples.
    """
    by_length = np.argsort(lengths, kind="stable")
    values, firsts, counts = np.unique(lengths[by_length], return_index=True, return_counts=True)
    available = values.tolist()
    next_of = dict(zip(available, firsts.tolist(), strict=True))
    left = dict(zip(available, counts.tolist(), strict=True))
    members, sizes = [], []
    while available:
        pattern = _fill_row(available, left, capacity)
        repeats = min(left[length] // count for length, count in pattern.items())
        columns = []
        for length, count in pattern.items():
            taken = count * repeats
            columns.append(by_length[next_of[length] : next_of[length] + taken].reshape(repeats, count))
            next_of[length] += taken
            left[length] -= taken
            if not left[length]:
                del available[bisect_right(available, length) - 1]
        members.append(np.hstack(columns).ravel())
        sizes.append(np.full(repeats, pattern.total()))
    return np.concatenate(members), np.concatenate(sizes)


def _fill_row(available: list[int], left: dict[int, int], room: int) -> Counter[int]:
    """How many examples of each length go into one row, longest first."""
    pattern: Counter[int] = Counter()
    limit = len(available)
    while (limit := bisect_right(available, room, hi=limit) - 1) >= 0:
        length = available[limit]
        pattern[length] = min(left[length], room // length)
        room -= length * pattern[length]
    return pattern


def cut(tokens: int, row: int, capacity: int) -> tuple[int, int]:
    """The start and stop of row number `row` in a run of `tokens` tokens.

    A last row of one token would have nothing to predict, so it takes one from the row before it.
    """
    start, stop = row * capacity, min((row + 1) * capacity, tokens)
    if tokens - start == 1:
        return start - 1, stop
    if tokens - stop == 1 and capacity > 2:
        return start, stop - 1
    return start, stop
