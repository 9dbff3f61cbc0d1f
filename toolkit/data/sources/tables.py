"""CSV and TSV files. Every cell is a string, exactly as it was typed."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

from toolkit.console import say
from toolkit.data.records import Item
from toolkit.data.sources.parts import Part
from toolkit.data.sources.streams import bounded_lines, open_text
from toolkit.data.sources.table_header import SAMPLE_LINES, Header, find_header
from toolkit.data.sources.values import MAX_RECORD_CHARACTERS, TOO_LARGE, bad_record, column_name, make_record

_QUOTING = 'Put double quotes around a cell that holds the delimiter or a line break, and write "" for a " in it.'


def read_table(part: Part) -> Iterator[Item]:
    # The limit is the process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    with open_text(part) as stream:
        lines = bounded_lines(stream)
        sample = _sample(lines)
        if (header := find_header(sample, part)) is None:
            return
        if header.title:
            say(f"{part.label}: the header is on line {header.line}, and the title above it is left out.")
        yield from _records(_Lines(chain(sample[header.last_line :], lines), header.last_line), header, part)


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > MAX_RECORD_CHARACTERS // 16:
            break
    return sample


class _TooLarge(Exception):
    pass


class _Lines(Iterator[str]):
    """Feeds the parser, and takes back the lines that a quote without an end has swallowed."""

    def __init__(self, lines: Iterator[str], lines_before: int) -> None:
        self._lines = lines
        self._returned: deque[str] = deque()
        self._size = 0
        self.row: list[str] = []
        self.row_number = lines_before + 1

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.row.append(line)
        self._size += len(line)
        if self._size > MAX_RECORD_CHARACTERS:
            raise _TooLarge
        return line

    def start_row(self) -> None:
        self.row_number += len(self.row)
        self.row, self._size = [], 0

    def keep_first_only(self) -> str:
        self._returned.extendleft(reversed(self.row[1:]))
        del self.row[1:]
        return self.row[0]


def _records(lines: _Lines, header: Header, part: Part) -> Iterator[Item]:
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    label = part.label
    while True:
        lines.start_row()
        place = f"{label}:{lines.row_number}"
        try:
            cells = next(rows)
        except StopIteration:
            return
        except _TooLarge:
            lines.keep_first_only()
            yield bad_record(place, *TOO_LARGE)
            continue
        except csv.Error:
            line = lines.keep_first_only()
            if header.delimiter != "\t" and part.reading.format != "tsv":
                yield bad_record(place, "A quoted cell has no closing quote, or goes on after it.", _QUOTING)
                continue
            # Many TSV writers never quote, so there such a quote is part of the text.
            cells = line.removesuffix("\n").split(header.delimiter)
        if any(cell.strip() for cell in cells) and not _repeats(header, cells):
            yield _record(place, header, cells)


def _repeats(header: Header, cells: list[str]) -> bool:
    """Whether this is the header again, as in files that were joined. In one column it could be a text."""
    return len(header.names) > 1 and [column_name(cell) for cell in cells[: len(header.names)]] == header.names


def _record(place: str, header: Header, cells: list[str]) -> Item:
    width = len(header.names)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        return bad_record(place, f"The header has {width} cells, and this row has {len(cells)}.", _QUOTING)
    # A column without a name is a margin or a row index.
    return make_record(place, {name: cell for name, cell in zip(header.names, cells, strict=False) if name})
