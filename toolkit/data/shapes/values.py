"""Reading one cell of a record."""

import json
from collections.abc import Mapping
from datetime import date, time
from numbers import Number
from typing import Any

from toolkit.data.records import BadRecord
from toolkit.data.sources.json_values import typed_decoder
from toolkit.data.sources.values import make_record
from toolkit.errors import Problem


class RowError(Exception):
    """A fault of one row, raised where the row's place is not known. A cause may start with the name of a cell."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause[:1].upper() + cause[1:], remedy

    def at(self, place: str) -> BadRecord:
        return BadRecord(Problem(place, self.cause, self.remedy))


def as_text(value: Any, what: str) -> str:
    """A scalar as it was typed. `what` names it in messages."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Number | date | time):
        return str(value)
    if isinstance(value, bytes):
        return _checked(value.decode(errors="surrogateescape"))
    if value is None:
        raise RowError(f"{what} has no value.", "Give it text, or remove the row.")
    kind = "an object" if isinstance(value, Mapping) else f"a {type(value).__name__}"
    raise RowError(f"{what} holds {kind}, not text.", "Give it text, or name another column in `columns`.")


def as_structure(value: Any, what: str) -> Any:
    """A list or object, which a CSV cell can only hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return _checked(typed_decoder().decode(value))
    except (ValueError, RecursionError) as error:
        raise RowError(f"{what} is not valid JSON: {error}.", "Write it as JSON, with double quotes.") from error


def as_list(value: Any, what: str) -> list[Any]:
    """A list, where a null or an empty cell stands for an empty one."""
    value = None if is_blank(value) else as_structure(value, what)
    if value is None:
        return []
    if not isinstance(value, list | tuple):
        raise RowError(f"{what} is not a list.", "Write it as a JSON list.")
    return list(value)


def as_plain_json(value: Any) -> Any:
    """`value` in the built-in JSON types, which are all that a chat template is shown."""
    return json.loads(json.dumps(value, default=str))


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _checked(value: Any) -> Any:
    """What is unpacked from a cell must meet the same limits as the record around it."""
    record = make_record("", {"cell": value})
    if isinstance(record, BadRecord):
        raise RowError(record.problem.cause, record.problem.remedy)
    return value
