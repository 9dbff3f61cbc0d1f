"""Counting the stored bytes that reading takes, from which a sample tells the size of the whole."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from toolkit.data.sources.stores.base import CHUNK


@dataclass
class Meter:
    stored_bytes: int = 0


_running: ContextVar[Meter | None] = ContextVar("meter", default=None)


@contextmanager
def metering() -> Iterator[Meter]:
    """Counts for the files that are opened within."""
    token = _running.set(meter := Meter())
    try:
        yield meter
    finally:
        _running.reset(token)


def metered(stream: io.BufferedReader) -> io.BufferedReader:
    meter = _running.get()
    return io.BufferedReader(_Counted(stream, meter), CHUNK) if meter else stream


class _Counted(io.RawIOBase):
    def __init__(self, stream: io.BufferedReader, meter: Meter) -> None:
        self._stream, self._meter = stream, meter

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._meter.stored_bytes += count
        return count
