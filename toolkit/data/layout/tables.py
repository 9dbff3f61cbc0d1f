"""Writing the two tables that say which tokens of a stream each row holds.

`spans` lists stretches of the stream. `ends` is a running total, whose unit depends on the layout:

| Layout                | A span is                  | `ends` has, for each | the total of |
|-----------------------|----------------------------|----------------------|--------------|
| SFT                   | an example                 | row                  | spans        |
| pretraining, packed   | a run of adjacent documents| span                 | tokens       |
| pretraining, unpacked | a document                 | span                 | rows         |
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from toolkit.data.layout.examples import EXAMPLE_TYPE
from toolkit.data.layout.packing import pack
from toolkit.data.summary import Counts
from toolkit.recipe.data import DataConfig

SPAN_TYPE = np.dtype([("start", "<i8"), ("length", "<i8")])
END_TYPE = np.dtype("<i8")
# SFT examples are packed this many at a time, which bounds memory and wastes less than a row each time.
_WINDOW = 1 << 20


def table_names(name: str) -> tuple[str, str]:
    return f"{name}.spans.bin", f"{name}.ends.bin"


def write_tables(folder: Path, name: str, chunks: Iterable[np.ndarray], task: str, config: DataConfig) -> Counts:
    spans_name, ends_name = table_names(name)
    with (folder / spans_name).open("wb") as spans, (folder / ends_name).open("wb") as ends:
        tables = _Tables(spans, ends)
        if task == "sft":
            return _whole_examples(tables, _windows(chunks), config)
        lay_out = _joined_documents if config.packing else _separate_documents
        return lay_out(tables, filter(len, chunks), config)


class _Tables:
    def __init__(self, spans: BinaryIO, ends: BinaryIO) -> None:
        self._spans = spans
        self._ends = ends
        self._total = 0

    def append(self, starts: np.ndarray, lengths: np.ndarray, sizes: np.ndarray) -> None:
        self._spans.write(np.stack([starts, lengths], axis=1).astype("<i8").tobytes())
        self._ends.write((np.cumsum(sizes) + self._total).astype(END_TYPE).tobytes())
        self._total += int(sizes.sum())


def _windows(chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same examples in groups of `_WINDOW`, however they were divided among files."""
    waiting, count = [np.empty(0, EXAMPLE_TYPE)], 0
    for chunk in chunks:
        waiting.append(chunk)
        count += len(chunk)
        while count >= _WINDOW:
            examples = np.concatenate(waiting)
            yield examples[:_WINDOW]
            waiting, count = [examples[_WINDOW:]], count - _WINDOW
    if count:
        yield np.concatenate(waiting)


def _whole_examples(tables: _Tables, windows: Iterable[np.ndarray], config: DataConfig) -> Counts:
    counts = Counts()
    for examples in windows:
        sizes = np.ones(len(examples), np.int64)
        if config.packing:
            members, sizes = pack(examples["length"], config.sequence_length)
            examples = examples[members]
        tables.append(examples["start"], examples["length"], sizes)
        counts += Counts(len(examples), int(examples["length"].sum()), int(examples["labels"].sum()), len(sizes))
    return counts


def _separate_documents(tables: _Tables, chunks: Iterable[np.ndarray], config: DataConfig) -> Counts:
    counts = Counts()
    for documents in chunks:
        lengths = documents["length"]
        rows = -(-lengths // config.sequence_length)
        tables.append(documents["start"], lengths, rows)
        tokens = int(np.maximum(lengths, 2 * rows).sum())
        counts += Counts(len(documents), tokens, tokens - int(rows.sum()), int(rows.sum()))
    return counts


def _joined_documents(tables: _Tables, chunks: Iterable[np.ndarray], config: DataConfig) -> Counts:
    capacity = config.sequence_length
    examples = tokens = starts_within_rows = last_length = 0
    for documents in chunks:
        starts, lengths = documents["start"], documents["length"]
        # Adjacent documents share a span, so the table stays tiny unless examples are held out between them.
        firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
        joined = np.add.reduceat(lengths, firsts)
        tables.append(starts[firsts], joined, joined)
        starts_within_rows += int(np.count_nonzero((tokens + np.cumsum(lengths) - lengths) % capacity))
        examples, tokens, last_length = examples + len(documents), tokens + int(lengths.sum()), int(lengths[-1])
    rows = -(-tokens // capacity)
    # `packing.cut` starts a last row of one token a token earlier, where a document of two would start as well.
    if tokens % capacity == 1 and last_length == 2:
        starts_within_rows -= 1
    tokens = max(tokens, 2 * rows)
    segments = rows + (starts_within_rows if config.isolate_documents else 0)
    return Counts(examples, tokens, tokens - segments, rows)
