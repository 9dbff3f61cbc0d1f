"""Sequences of rows that are read only when indexed."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import overload

from toolkit.data.rows import Row


class LazyRows(Sequence[Row]):
    """Gives negative indices and lazy slices to a subclass that has `__len__` and `_row`."""

    @abstractmethod
    def _row(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        indices = range(len(self))
        return _Slice(self, indices[index]) if isinstance(index, slice) else self._row(indices[index])

    def __iter__(self) -> Iterator[Row]:
        return map(self._row, range(len(self)))


class _Slice(LazyRows):
    def __init__(self, rows: Sequence[Row], indices: range) -> None:
        self._rows = rows
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def _row(self, index: int) -> Row:
        return self._rows[self._indices[index]]
