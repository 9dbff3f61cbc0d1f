"""What every record must satisfy, whichever format it came from."""

import re
from collections.abc import Mapping
from typing import Any

from toolkit.data.records import BadRecord, Record
from toolkit.errors import Problem

MAX_RECORD_CHARACTERS = 64_000_000
MAX_NESTING = 64

TOO_LARGE = (
    f"The record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters.",
    "Split it, or keep so long a document in a text file of its own, which may have any size.",
)
TOO_DEEP = (f"The record is nested deeper than the limit of {MAX_NESTING} levels.", "Flatten or remove it.")

_SURROGATE = re.compile("[\ud800-\udfff]")


class _Unusable(Exception):
    """Carries a cause and a remedy out of the walk through a record."""


def bad_record(place: str, cause: str, remedy: str) -> BadRecord:
    return BadRecord(Problem(place, cause, remedy))


def column_name(name: object) -> str:
    return str(name).replace("\ufeff", "").strip()


def find_invalid_character(text: str) -> re.Match[str] | None:
    """The first lone surrogate, on which tokenizers fail. Bytes that do not decode are read as such too."""
    try:
        text.encode()  # Many times quicker than the search.
    except UnicodeEncodeError:
        return _SURROGATE.search(text)
    return None


def explain_invalid_character(character: str) -> tuple[str, str]:
    if "\udc80" <= character <= "\udcff":
        return (
            f"The byte 0x{ord(character) & 0xFF:02X} is not valid in the file's encoding, which is UTF-8 by default.",
            "Save the file as UTF-8, or set `encoding` on the source: cp1252 is usual on Western European Windows.",
        )
    return f"The text holds \\u{ord(character):04x}, which is half of a character.", "Complete or remove it."


def make_record(place: str, value: object) -> Record | BadRecord:
    """The record for a mapping, or for a string, which stands for `{"text": ...}`."""
    if isinstance(value, str):
        value = {"text": value}
    if not isinstance(value, Mapping):
        kind = "a list" if isinstance(value, list | tuple) else f"{value!r:.40}"
        remedy = 'Write it like {"text": "..."}, or a conversation like {"messages": [...]}.'
        return bad_record(place, f"The record is {kind}, which has no columns.", remedy)
    fields = {column_name(name): cell for name, cell in value.items()}
    if len(fields) < len(value):
        return bad_record(place, "Two column names differ only in the blanks around them.", "Rename one of them.")
    try:
        _check(fields, 1, MAX_RECORD_CHARACTERS)
    except _Unusable as unusable:
        return bad_record(place, *unusable.args)
    return Record(place, fields)


def _check(container: Any, depth: int, room: int) -> int:
    """Walk a dict or list that may hold `room` more characters, and return the room that is left."""
    if depth > MAX_NESTING:
        raise _Unusable(*TOO_DEEP)
    for value in [*container, *container.values()] if isinstance(container, dict) else container:
        if isinstance(value, str):
            room -= len(value)
            if room < 0:
                raise _Unusable(*TOO_LARGE)
            if not value.isascii() and (invalid := find_invalid_character(value)):
                raise _Unusable(*explain_invalid_character(invalid[0]))
        elif isinstance(value, (dict, list, tuple)):
            room = _check(value, depth + 1, room)
    return room
