"""`metrics.jsonl`: one line for each log or evaluation."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from toolkit.runs.folder import RunFolder

METRICS = "metrics.jsonl"
_UPLOAD_BYTES_PER_SECOND = 100_000


def read_metrics(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """The whole lines; a crash or a full disk may have torn one."""
    for line in (folder.read(METRICS) or b"").splitlines():
        try:
            entry = json.loads(line)
        except ValueError:
            continue
        if isinstance(entry, dict) and isinstance(entry.get("step"), int):
            yield entry


def _encode(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry, allow_nan=False).encode() + b"\n"


class MetricsLog:
    """Continues the log after `last_step`. Lines wait in memory for as long as the store refuses them."""

    def __init__(self, folder: RunFolder, last_step: int) -> None:
        self._folder = folder
        # Steps after the checkpoint will be trained, and logged, again.
        kept = (entry for entry in read_metrics(folder) if last_step > 0 and entry["step"] <= last_step)
        self._content = bytearray().join(map(_encode, kept))
        folder.write(METRICS, bytes(self._content))
        self._stored = len(self._content)
        self._stored_at = time.monotonic()

    def append(self, entry: Mapping[str, Any]) -> None:
        self._content += _encode(entry)

    def flush(self, *, durable: bool) -> None:
        """Store the waiting lines. An object cannot grow, so a long remote log is rewritten less often."""
        size = len(self._content)
        if self._folder.is_remote:
            is_due = durable or time.monotonic() - self._stored_at > size / _UPLOAD_BYTES_PER_SECOND
            if size == self._stored or not is_due:
                return
            self._folder.write(METRICS, bytes(self._content[:size]))
        elif size > self._stored or durable:
            with Path(self._folder.path(METRICS)).open("r+b") as file:
                # Writing at a known offset also mends a line that an earlier attempt left torn.
                file.seek(self._stored)
                file.write(self._content[self._stored : size])
                file.flush()
                if durable:
                    os.fsync(file.fileno())
        self._stored, self._stored_at = size, time.monotonic()
