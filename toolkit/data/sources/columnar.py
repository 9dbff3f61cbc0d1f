"""Parquet and Arrow files, read a few rows at a time."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.data.records import Item
from toolkit.data.sources.json_values import TypedFloat, typed_decoder
from toolkit.data.sources.parts import Part
from toolkit.data.sources.stores.base import CHUNK
from toolkit.data.sources.streams import open_bytes
from toolkit.data.sources.values import bad_record, make_record
from toolkit.errors import InputError
from toolkit.storage import local_cache

_ROWS_AT_ONCE = 64

_Converter = Callable[[Any], Any]


def read_columnar(part: Part) -> Iterator[Item]:
    with open_bytes(part) as stream, ExitStack() as cleanup:
        try:
            number = 0
            for batch in _batches(stream, part, cleanup):
                convert = _converter(pa.struct(batch.schema))
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        yield _record(f"{part.label}, row {number}", row, convert)
        except (pa.ArrowException, UnicodeError, OverflowError) as error:
            raise InputError(
                part.label,
                f"This is not a whole, valid {part.reading.format.title()} file: {str(error).strip().rstrip('.')}.",
                "If it is truncated or damaged, copy or download it again.",
            ) from None


def _batches(stream: io.BufferedReader, part: Part, cleanup: ExitStack) -> Iterator[pa.RecordBatch]:
    if part.reading.format == "parquet":
        # By default a whole row group is held in memory, and a file may be a single one.
        file = pq.ParquetFile(_seekable(stream, cleanup), buffer_size=CHUNK, pre_buffer=False)
        schema, batches = file.schema_arrow, file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    elif stream.peek(6).startswith(b"ARROW1"):
        file = pa.ipc.open_file(_seekable(stream, cleanup))
        schema, batches = file.schema, map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pa.ipc.open_stream(stream)
        schema = batches.schema
    if len(set(schema.names)) < len(schema.names):
        raise InputError(part.label, "Two columns have the same name.", "Give each column a name of its own.")
    return batches


def _seekable(stream: io.BufferedReader, cleanup: ExitStack) -> Any:
    """These files have their index at the end, so one that only streams is copied to disk first."""
    if stream.seekable():
        return stream
    local_cache().mkdir(parents=True, exist_ok=True)
    copy = cleanup.enter_context(tempfile.TemporaryFile(dir=local_cache()))  # noqa: SIM115
    shutil.copyfileobj(stream, copy, CHUNK)
    return copy


def _record(place: str, row: dict[str, Any], convert: _Converter | None) -> Item:
    try:
        return make_record(place, convert(row) if convert else row)
    except (ValueError, RecursionError) as error:
        return bad_record(place, f"A cell of JSON type cannot be read: {error}.", "Correct the cell.")


def _converter(kind: pa.DataType) -> _Converter | None:
    """What turns pyarrow's value of this type into the value that was stored, where the two differ."""
    convert: _Converter
    if isinstance(kind, pa.JsonType):
        # `datasets` stores values of mixed structure so, such as messages with and without tool calls.
        convert = typed_decoder().decode
    elif pa.types.is_float32(kind) or pa.types.is_float16(kind):
        # Widened to Python's float, 1.1 would read 1.100000023841858.
        narrow = kind.to_pandas_dtype()
        convert = lambda value: TypedFloat(str(narrow(value)))  # noqa: E731
    elif isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        if (each := _converter(kind.value_type)) is None:
            return None
        convert = lambda values: [each(value) for value in values]  # noqa: E731
    elif isinstance(kind, pa.StructType):
        members = {field.name: found for field in kind if (found := _converter(field.type))}
        if not members:
            return None
        convert = lambda row: row | {name: member(row[name]) for name, member in members.items()}  # noqa: E731
    else:
        return None
    return lambda value: None if value is None else convert(value)
