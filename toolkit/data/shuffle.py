"""Seeded randomness from integer arithmetic alone, since a library's random stream may change between releases."""

from typing import TypeVar

import numpy as np

Bits = TypeVar("Bits", int, np.ndarray)

_MASK = 2**64 - 1
_ROUNDS = 8
# A Feistel network on fewer bits than this shuffles unevenly.
_SMALLEST_HALF = 3


def scramble(value: Bits) -> Bits:
    """SplitMix64's bijection on 64 bits, for an int or an array of uint64."""
    value = (value + 0x9E3779B97F4A7C15) & _MASK
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK
    return value ^ (value >> 31)


class Permutation:
    """A shuffle of `range(size)` that is computed one index at a time, in constant time and memory."""

    def __init__(self, size: int, *seeds: int) -> None:
        key = 0
        for seed in seeds:
            key = scramble(key ^ seed)
        self._size = size
        self._round_keys = [scramble(key ^ number) for number in range(_ROUNDS)]
        self._half_bits = max(_SMALLEST_HALF, ((size - 1).bit_length() + 1) // 2)

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        # The network permutes a power of four. Following its cycle back into range permutes `range(size)`.
        while (index := self._feistel(index)) >= self._size:
            pass
        return index

    def _feistel(self, value: int) -> int:
        half_mask = (1 << self._half_bits) - 1
        left, right = value >> self._half_bits, value & half_mask
        for key in self._round_keys:
            left, right = right, left ^ (scramble(key ^ right) & half_mask)
        return (left << self._half_bits) | right
