"""Several shards read as one run of tokens."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.data.store.shard import INDEX, INDEX_TYPE, TOKENS, TRAINED, Shard

# Each mapping holds a file open, and a process may often have only 1024.
_MOST_MAPPED_FILES = 128


class MappedFiles:
    """Files as read-only arrays, mapped at first use. A pickled copy maps them anew."""

    def __init__(self) -> None:
        self.array = lru_cache(_MOST_MAPPED_FILES)(_map)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFiles, ()


def _map(folder: Path, name: str, dtype: np.dtype | str) -> np.ndarray:
    return np.asarray(np.memmap(folder / name, dtype, mode="r"))


class Stream:
    """A position counts tokens from the start of the first shard."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = list(shards)
        self._starts = [0, *accumulate(shard.tokens for shard in shards)]
        self._files = MappedFiles()

    def tokens(self, start: int, stop: int) -> np.ndarray:
        pieces = [
            self._files.array(shard.entry.folder, TOKENS, shard.entry.facts["token_type"])[low:high]
            for shard, _, low, high in self._overlaps(start, stop)
        ]
        return np.concatenate(pieces, dtype=np.int64)

    def trained(self, start: int, stop: int) -> np.ndarray:
        """Which tokens are trained. Only SFT shards store this."""
        overlaps = self._overlaps(start, stop)
        return np.concatenate(
            [self._files.array(shard.entry.folder, TRAINED, "?")[low:high] for shard, _, low, high in overlaps]
        )

    def example_ends(self, start: int, stop: int) -> list[int]:
        """The positions p with `start < p <= stop` at which an example ends."""
        found: list[int] = []
        for shard, offset, low, high in self._overlaps(start, stop):
            ends = self._files.array(shard.entry.folder, INDEX, INDEX_TYPE)["end"]
            # Not `np.searchsorted`, which would copy the whole column.
            found += (ends[bisect_right(ends, low) : bisect_right(ends, high)] + offset).tolist()
        return found

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Shard, int, int, int]]:
        """Each shard with tokens in the range, its own position, and the range within it."""
        for number in range(bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)):
            shard, offset = self._shards[number], self._starts[number]
            if shard.tokens:
                yield shard, offset, max(start - offset, 0), min(stop - offset, shard.tokens)
