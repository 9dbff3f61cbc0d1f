"""TensorBoard's event files, in the run folder."""

import io
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from toolkit.runs.folder import RunFolder

TENSORBOARD = "tensorboard"
_PREFIX = "events.out.tfevents."
# An object cannot grow, so one is written anew until it is this large, and then the next is begun.
_OBJECT_BYTES = 1 << 20
_UPLOAD_SECONDS = 15.0


class TensorBoard:
    """TensorBoard's own writer knows no buckets without TensorFlow, so only its encoding is used."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._number = 0
        self._content = io.BytesIO()
        self._stored_bytes = 0
        self._stored_at = 0.0

    @property
    def _file(self) -> str:
        """Readers go by the order of the names, so they are numbered: the clocks of two nodes may differ."""
        return f"{TENSORBOARD}/{_PREFIX}{self._number:06d}"

    def open(self, next_step: int) -> int:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        endings = (name.removeprefix(_PREFIX) for name in self._folder.entries(TENSORBOARD))
        self._number = max((int(ending) for ending in endings if ending.isdecimal()), default=0)
        wanted = min(next_step, _step_after(self._folder.read(self._file) or b""))
        self._begin_file()
        # A reader forgets what it has seen from this step on.
        self._write(step=wanted, session_log=SessionLog(status=SessionLog.START))
        return wanted

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        if self._stored_bytes == self._content.tell() >= _OBJECT_BYTES:
            self._begin_file()
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def flush(self) -> None:
        if not self._folder.is_remote or time.monotonic() - self._stored_at >= _UPLOAD_SECONDS:
            self.finish()

    def finish(self) -> None:
        self._stored_at = time.monotonic()
        if self._stored_bytes == self._content.tell():
            return
        content = self._content.getvalue()
        if self._folder.is_remote or not self._stored_bytes:
            self._folder.write(self._file, content)
        else:
            # In place, since a TensorBoard that is running keeps the file open.
            with Path(self._folder.path(self._file)).open("r+b") as file:
                file.seek(self._stored_bytes)
                file.write(content[self._stored_bytes :])
        self._stored_bytes = len(content)

    def abandon(self) -> None:
        """Nothing is held open."""

    def _begin_file(self) -> None:
        self._number += 1
        self._content, self._stored_bytes = io.BytesIO(), 0
        self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(self._content).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _step_after(content: bytes) -> int:
    """The first step that an event file lacks. A record is a length, a checksum, an event and another checksum."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    step, start = 0, 12
    while start <= len(content):
        end = start + struct.unpack_from("<Q", content, start - 12)[0]
        if end == start or end + 4 > len(content):
            break
        try:
            event = Event.FromString(content[start:end])
        except DecodeError:
            break
        step, start = event.step + event.HasField("summary"), end + 16
    return step
