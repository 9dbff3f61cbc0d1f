"""Finding a table's header and delimiter under whatever a spreadsheet or a person put above it.

The cells of training data are prose, full of commas and line breaks, which defeats `csv.Sniffer`.
The header is the one row that can be trusted, so it decides.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from toolkit.data.sources.parts import Part
from toolkit.data.sources.values import column_name
from toolkit.errors import InputError

SAMPLE_LINES = 200
_MAX_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_USUAL_NAMES = {"text", "prompt", "completion", "instruction", "output", "messages", "conversations"}


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    spaced: bool
    """A blank follows each delimiter, as in `prompt, completion`."""
    line: int
    last_line: int
    title: bool
    fits: bool
    """At least half of the rows below have as many cells."""


def find_header(sample: list[str], part: Part) -> Header | None:
    """The header among the first lines of a table, or None if all are blank."""
    if sample and sample[0].startswith("```"):
        raise InputError(f"{part.label}:1", "The table is inside a Markdown fence.", "Remove both lines of ```.")
    delimiters = part.reading.delimiter or _DELIMITERS
    # Excel's way to state the delimiter.
    if sample and (stated := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n', sample[0], re.IGNORECASE)):
        delimiters, sample = part.reading.delimiter or stated[1], ["\n", *sample[1:]]
    candidates = [header for delimiter in delimiters for header in _candidates(sample, delimiter)]
    if not candidates or not any(line.strip(delimiters + ' "\n') for line in sample):
        return None
    header = _choose(candidates, _USUAL_NAMES.union(part.reading.header_names), part)
    for name, count in Counter(filter(None, header.names)).items():
        if count > 1:
            cause = f"The header has {count} columns named {name!r:.60}."
            raise InputError(f"{part.label}:{header.line}", cause, "Give each column a name of its own.")
    return header


def _rows(sample: list[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, the last line and the cells of each row that is not blank."""
    reader, first = csv.reader(sample, delimiter=delimiter, skipinitialspace=delimiter != " "), 1
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield first, reader.line_num, cells
        first = reader.line_num + 1


def _candidates(sample: list[str], delimiter: str) -> Iterator[Header]:
    rows = list(_rows(sample, delimiter))
    for index, (first, last, cells) in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        names = [column_name(cell) for cell in cells]
        while names and not names[-1]:
            names.pop()
        below = [len(names) <= len(row) and not "".join(row[len(names) :]) for _, _, row in rows[index + 1 :]]
        line = sample[first - 1]
        yield Header(
            names,
            # In a single column nothing is separated, so a comma needs no quotes.
            delimiter if len(cells) > 1 else _NO_DELIMITER,
            spaced=len(cells) > 1 and line.count(delimiter + " ") == len(cells) - 1,
            line=first,
            last_line=last,
            title=index > 0,
            fits=2 * sum(below) >= len(below),
        )


def _choose(candidates: list[Header], known: set[str], part: Part) -> Header:
    """The first row that names a known column, else the first that has several names, else the first."""

    def known_names(header: Header) -> int:
        return sum(name.casefold() in known for name in header.names)

    named = [header for header in candidates if known_names(header)]
    if named:
        # A title such as "Prompt, with answers" holds a known name too, but fewer than the header.
        # Rows below one that is all names are data, whatever they say.
        last = min((header.line for header in named if _is_all_names(header)), default=SAMPLE_LINES)
        return min(named, key=lambda header: (header.line > last, -known_names(header), header.line))
    wide = [header for header in candidates if header.fits and sum(map(bool, header.names)) > 1]
    if not wide:
        return min(candidates, key=lambda header: (header.line, -len(header.names)))
    first, *others = sorted(wide, key=lambda header: header.line)
    if others and others[0].line == first.line:
        raise InputError(
            f"{part.label}:{first.line}",
            f"The cells could be separated by {first.delimiter!r} or by {others[0].delimiter!r}.",
            "Set `delimiter` on the source, and see that the table has a header.",
        )
    return first


def _is_all_names(header: Header) -> bool:
    return header.fits and all(re.fullmatch(r"[\w.-]*", name) for name in header.names)
