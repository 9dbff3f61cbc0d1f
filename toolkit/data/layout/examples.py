"""Stored examples as columns, a chunk at a time, so that memory does not grow with the data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from toolkit.data.store.shard import INDEX, INDEX_TYPE, TRAINED, Shard
from toolkit.errors import InputError
from toolkit.recipe.data import DataConfig

# `number` counts within the source, and `start` is a position in the stream.
EXAMPLE_TYPE = np.dtype([("number", "<i8"), ("start", "<i8"), ("length", "<i8"), ("labels", "<i8"), ("hash", "<u8")])
_CHUNK_EXAMPLES = 1 << 18
_CHUNK_TOKENS = 1 << 24


@dataclass(frozen=True)
class StoredSource:
    """The shards of the source at the recipe key `place`, and its position in the stream of its side."""

    place: str
    path: str
    shards: Sequence[Shard]
    start: int

    @property
    def examples(self) -> int:
        return sum(shard.examples for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


@dataclass
class Tally:
    """What became of a source's examples. `lengths` counts them all, before any is cut or dropped."""

    lengths: Counter[int] = field(default_factory=Counter)
    truncated: int = 0
    dropped: int = 0
    unlabelled: int = 0


def usable_examples(source: StoredSource, task: str, config: DataConfig, tally: Tally) -> Iterator[np.ndarray]:
    """The examples to lay out, in source order. SFT examples are cut to a row, and those without a label left out."""
    offset, earlier = source.start, 0
    for shard in source.shards:
        for first, examples in _chunks(shard):
            examples["number"] = earlier + first + np.arange(len(examples))
            lengths, counts = np.unique(examples["length"], return_counts=True)
            tally.lengths.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
            if task == "sft":
                examples = _fit(examples, shard, first, config, tally)
            examples["start"] += offset
            yield examples
        offset, earlier = offset + shard.tokens, earlier + shard.examples


def overlong_error(place: str, length: int, sequence_length: int) -> InputError:
    return InputError(
        place,
        f"This example has {length:,} tokens, and a row holds {sequence_length:,}.",
        "Raise data.sequence_length, or set data.overlong to truncate or drop.",
    )


def _chunks(shard: Shard) -> Iterator[tuple[int, np.ndarray]]:
    first = start = 0
    while first < shard.examples:
        count = min(_CHUNK_EXAMPLES, shard.examples - first)
        index = np.fromfile(shard.entry.folder / INDEX, INDEX_TYPE, count, offset=first * INDEX_TYPE.itemsize)
        while len(index):
            count = max(1, int(np.searchsorted(index["end"], start + _CHUNK_TOKENS)))
            chunk, index = index[:count], index[count:]
            examples = np.empty(count, EXAMPLE_TYPE)
            examples["length"] = np.diff(chunk["end"], prepend=start)
            examples["start"] = chunk["end"] - examples["length"]
            examples["labels"] = examples["length"] - 1
            examples["hash"] = chunk["hash"]
            yield first, examples
            first, start = first + count, int(chunk["end"][-1])


def _fit(examples: np.ndarray, shard: Shard, first: int, config: DataConfig, tally: Tally) -> np.ndarray:
    overlong = examples["length"] > config.sequence_length
    if config.overlong == "error" and overlong.any():
        number = int(overlong.argmax())
        place = next(islice(shard.places(), first + number, None))
        raise overlong_error(place, int(examples["length"][number]), config.sequence_length)

    base = int(examples["start"][0])
    trained = np.fromfile(shard.entry.folder / TRAINED, np.uint8, int(examples["length"].sum()), offset=base)
    trained_before = np.zeros(len(trained) + 1, np.int32)
    np.cumsum(trained, out=trained_before[1:], dtype=np.int32)
    examples["length"] = np.minimum(examples["length"], config.sequence_length)
    starts = examples["start"] - base
    examples["labels"] = trained_before[starts + examples["length"]] - trained_before[starts + 1]

    dropped = overlong & (config.overlong == "drop")
    kept = ~dropped & (examples["labels"] > 0)
    tally.dropped += int(dropped.sum())
    tally.unlabelled += int((~dropped & ~kept).sum())
    tally.truncated += int((overlong & kept).sum())
    return examples[kept]
