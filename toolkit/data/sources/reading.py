"""Reading one part, whatever its format."""

from collections.abc import Callable, Iterator

from toolkit.data.records import Item
from toolkit.data.sources.columnar import read_columnar
from toolkit.data.sources.functions import read_function
from toolkit.data.sources.json_files import read_json
from toolkit.data.sources.parts import Part
from toolkit.data.sources.tables import read_table
from toolkit.data.sources.text_files import read_text
from toolkit.data.sources.token_files import read_tokens
from toolkit.errors import InputError

_READERS: dict[str, Callable[[Part], Iterator[Item]]] = {
    "text": read_text,
    "json": read_json,
    "jsonl": read_json,
    "csv": read_table,
    "tsv": read_table,
    "parquet": read_columnar,
    "arrow": read_columnar,
    "bin": read_tokens,
    "function": read_function,
}


def read(part: Part) -> Iterator[Item]:
    """Stream a part's items. A row that can be skipped is a `BadRecord`; any other fault raises `InputError`."""
    empty = True
    for item in _READERS[part.reading.format](part):
        empty = False
        yield item
    if empty:
        raise InputError(part.label, "It is empty: there is no text and no record.", "Fill it, or leave it out.")
