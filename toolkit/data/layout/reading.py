"""Reading rows through the tables of a layout."""

from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from toolkit.data.layout.packing import cut
from toolkit.data.layout.tables import END_TYPE, SPAN_TYPE, table_names
from toolkit.data.lazy import LazyRows
from toolkit.data.rows import UNTRAINED, Row
from toolkit.data.store.stream import MappedFiles, Stream
from toolkit.recipe.data import DataConfig

_Range = tuple[int, int]


@dataclass(frozen=True, eq=False)
class StoredRows(LazyRows):
    """The rows of the tables `name` in `folder`. Nothing is opened before a row is read."""

    stream: Stream
    folder: Path
    name: str
    rows: int
    task: str
    config: DataConfig
    _files: MappedFiles = field(default_factory=MappedFiles)

    def __len__(self) -> int:
        return self.rows

    def _row(self, index: int) -> Row:
        spans_name, ends_name = table_names(self.name)
        spans = self._files.array(self.folder, spans_name, SPAN_TYPE)
        ends = self._files.array(self.folder, ends_name, END_TYPE)
        if self.task == "sft":
            ranges = [(start, start + length) for start, length in spans[_before(ends, index) : ends[index]].tolist()]
            trained = np.concatenate([self.stream.trained(*each) for each in ranges])
            return self._assemble(ranges, [stop - start for start, stop in ranges], trained)
        ranges = self._joined(spans, ends, index) if self.config.packing else self._separate(spans, ends, index)
        return self._assemble(ranges, self._document_segments(ranges), trained=True)

    def _joined(self, spans: np.ndarray, ends: np.ndarray, index: int) -> list[_Range]:
        position, stop = cut(int(ends[-1]), index, self.config.sequence_length)
        number = bisect_right(ends, position)
        ranges = []
        while position < stop:
            shift = int(spans[number]["start"]) - _before(ends, number)
            reached = min(stop, int(ends[number]))
            ranges.append((position + shift, reached + shift))
            position, number = reached, number + 1
        return ranges

    def _separate(self, spans: np.ndarray, ends: np.ndarray, index: int) -> list[_Range]:
        number = bisect_right(ends, index)
        start, length = spans[number].tolist()
        low, high = cut(length, index - _before(ends, number), self.config.sequence_length)
        return [(start + low, start + high)]

    def _document_segments(self, ranges: list[_Range]) -> list[int]:
        if not self.config.isolate_documents:
            return [sum(stop - start for start, stop in ranges)]
        edges = [[start, *self.stream.example_ends(start, stop - 1), stop] for start, stop in ranges]
        return [length for each in edges for length in np.diff(each).tolist()]

    def _assemble(self, ranges: list[_Range], segments: list[int], trained: np.ndarray | bool) -> Row:
        input_ids = np.concatenate([self.stream.tokens(*each) for each in ranges])
        labels = np.where(trained, input_ids, UNTRAINED)
        labels[np.cumsum(segments) - segments] = UNTRAINED
        return Row(input_ids, labels, tuple(segments))


def _before(ends: np.ndarray, number: int) -> int:
    return int(ends[number - 1]) if number else 0
