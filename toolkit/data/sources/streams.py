"""A part's content as a stream of bytes, of text or of lines, unpacked and decoded."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, TextIO

import pyarrow

from toolkit.data.sources.formats import is_named_compressed
from toolkit.data.sources.metering import metered
from toolkit.data.sources.parts import Part
from toolkit.data.sources.repositories import HUB_FILES, open_hub_file
from toolkit.data.sources.stores import store_of
from toolkit.data.sources.stores.base import CHUNK
from toolkit.data.sources.values import MAX_RECORD_CHARACTERS
from toolkit.errors import InputError

_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16, whose mark it starts with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_bytes(part: Part) -> Iterator[io.BufferedReader]:
    on_hub = part.location.startswith(HUB_FILES)
    stored = open_hub_file(part.location) if on_hub else store_of(part.location, part.label).open(part.location)
    try:
        with stored:
            yield _unpacked(metered(stored), part)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            part.label,
            f"The file cannot be read to its end: {error}.",
            "If it is truncated or damaged, copy or download it again.",
        ) from None
    # Otherwise the tokens of new content would be stored under the fingerprint of the old. A commit cannot change.
    if not on_hub and store_of(part.location, part.label).describe(part.location).version != part.version:
        raise InputError(part.label, "The file changed while it was in use.", "Run again once it is complete.")


def _unpacked(stored: Any, part: Part) -> io.BufferedReader:
    # Token ids can spell any signature.
    if part.reading.format == "bin" and not is_named_compressed(part.location):
        return stored
    head = stored.peek(10)
    unpacked: Any
    if head.startswith(b"\x1f\x8b"):
        unpacked = gzip.GzipFile(fileobj=stored)
    elif re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        # Unlike the reader of the zstandard package, this one notices a truncated file.
        unpacked = pyarrow.CompressedInputStream(stored, "zstd")
    elif re.match(rb"BZh[1-9]1AY&SY", head):
        unpacked = bz2.BZ2File(stored)
    elif head.startswith(b"\xfd7zXZ\x00"):
        unpacked = lzma.LZMAFile(stored)  # noqa: SIM115
    else:
        return stored
    return io.BufferedReader(_Forward(unpacked), CHUNK)


class _Forward(io.RawIOBase):
    """Lets anything with a `read` be buffered, and tells readers that it cannot seek."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = source

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def open_text(part: Part) -> Iterator[TextIO]:
    """Every line ends in "\\n". A byte that does not decode becomes a surrogate, so that its line can be named."""
    with open_bytes(part) as stream:
        encoding = _encoding(stream.peek(4096)[:4096], part)
        try:
            yield io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
        except UnicodeError:
            raise InputError(
                part.label,
                f"The file is not valid {encoding}.",
                "If it was cut short, copy it again. Otherwise save it as UTF-8, or set `encoding` on the source.",
            ) from None


def _encoding(head: bytes, part: Part) -> str:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(part.label, "This is a Git LFS pointer, without the data.", "Run `git lfs pull` beside it.")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    if part.reading.encoding:
        return part.reading.encoding
    # In UTF-16 without a mark, blanks, digits and Latin letters put a zero in every other byte.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if even + odd <= max(1, len(head) // 50):
        return "utf-8"
    if min(even, odd) * 10 < max(even, odd) and max(even, odd) > len(head) // 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    raise InputError(
        part.label,
        "The file holds many zero bytes, so it is not UTF-8 text.",
        "Set `format` on the source if it is not text, or `encoding` if it is, such as utf-16-le.",
    )


def bounded_lines(stream: TextIO, head: str = "") -> Iterator[str]:
    """The lines of `head`, which was read already, and of the rest. One over the limit is cut just past it."""
    *whole, started = head.split("\n")
    yield from (line + "\n" for line in whole)
    line = started + stream.readline(MAX_RECORD_CHARACTERS + 1)
    while line:
        yield line
        while line and not line.endswith("\n"):
            line = stream.readline(CHUNK)
        line = stream.readline(MAX_RECORD_CHARACTERS + 1)
