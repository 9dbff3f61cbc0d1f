"""`metrics.jsonl`: one line for each log or evaluation, in the order of their steps."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from toolkit.runs.folder import SLOWEST_BYTES_PER_SECOND, RunFolder

METRICS = "metrics.jsonl"
_BLOCK_BYTES = 1 << 16


def newest_first(folder: RunFolder, name: str = METRICS) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line, with the offset of its end. Only as much of the file is read as is asked for."""
    start, unread = folder.entries().get(name, 0), b""
    while start > 0:
        end, start = start, max(start - _BLOCK_BYTES, 0)
        block = (folder.read(name, start, end) or b"") + unread
        lines, end = block.splitlines(keepends=True), start + len(block)
        unread = lines.pop(0) if start and lines else b""
        for line in reversed(lines):
            if entry := decode_line(line):
                yield entry, end
            end -= len(line)


def decode_line(line: bytes) -> dict[str, Any] | None:
    """A crash or a full disk may have torn a line."""
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if line.endswith(b"\n") and isinstance(entry, dict) and isinstance(entry.get("step"), int) else None


class MetricsLog:
    """Continues the log after `last_step`. Lines wait in memory for as long as the store refuses them."""

    def __init__(self, folder: RunFolder, last_step: int, name: str = METRICS) -> None:
        self._folder = folder
        self._name = name
        self._waiting: list[bytes] = []
        self._stored_at = time.monotonic()
        # Steps after the checkpoint will be trained, and logged, again.
        ends = (end for entry, end in newest_first(folder, name) if entry["step"] <= last_step)
        self._size = next(ends, 0) if last_step else 0
        # An object cannot grow, so a log in a bucket is held in memory and written anew.
        self._object = (folder.read(name, 0, self._size) or b"") if folder.is_remote and self._size else b""
        if folder.is_remote or not self._size:
            folder.write(name, self._object)
        else:
            os.truncate(folder.path(name), self._size)

    def append(self, entry: Mapping[str, Any]) -> None:
        self._waiting.append(json.dumps(entry, allow_nan=False).encode() + b"\n")

    def flush(self, *, durable: bool) -> None:
        """Store the waiting lines. Unless they must be durable, a long log in a bucket is rewritten less often."""
        lines = self._waiting[:]
        added = b"".join(lines)
        if self._folder.is_remote:
            is_due = durable or time.monotonic() - self._stored_at > self._size / SLOWEST_BYTES_PER_SECOND
            if not (added and is_due):
                return
            self._folder.write(self._name, whole := self._object + added)
            self._object = whole
        elif added or durable:
            with Path(self._folder.path(self._name)).open("r+b") as file:
                # Writing at a known offset also mends a line that a full disk left torn.
                file.seek(self._size)
                file.write(added)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
        del self._waiting[: len(lines)]
        self._size, self._stored_at = self._size + len(added), time.monotonic()
