"""Asynchronous saves: training waits for a copy to host memory, and a thread does the rest."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from toolkit.errors import ToolkitError
from toolkit.runs.checkpoints import INDEX, SCALARS, Checkpoint, Retention, StoredFile, checksum, data_file
from toolkit.runs.folder import Content, RunFolder
from toolkit.runs.lease import confirm_claim
from toolkit.runs.patience import patiently
from toolkit.runs.record import RunRecord
from toolkit.runs.writer import RunWriter
from toolkit.training.checkpoint.layout import Index
from toolkit.training.checkpoint.staging import Stage
from toolkit.training.checkpoint.state import TrainingState
from toolkit.training.progress import Progress
from toolkit.training.world import World
from toolkit.upstream.dcp import save_together

# Until a save has been made: a weight and two moments in fp32, written at a cautious speed.
_BYTES_PER_PARAMETER = 12
_BYTES_PER_SECOND = 100e6
_GRACE_SECONDS = 15


class Saver:
    """At most one save is in flight. Leaving the context waits for it, also when training has failed."""

    def __init__(
        self,
        state: TrainingState,
        folder: RunFolder,
        writer: RunWriter | None,
        retention: Retention,
        world: World,
        record: RunRecord,
    ) -> None:
        self._record = record
        self._state = state
        self._folder = folder
        self._writer = writer
        self._retention = retention
        self._world = world
        self._thread_world = world.for_another_thread()
        self._claim = world.gather(writer.lease.claim if writer else "")[0]
        self._stage = Stage(data_file(world.rank))
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._timed_seconds: float | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._wait()
        elif self._thread is not None and issubclass(kind, Exception):
            # The save in flight is still worth having, but a peer that it needs may be gone.
            self._thread.join(None if self._world.size == 1 else _GRACE_SECONDS)

    @property
    def seconds(self) -> float:
        """How long a save takes, from start to finish."""
        if self._timed_seconds is not None:
            return self._timed_seconds
        return self._expected_bytes / _BYTES_PER_SECOND

    @property
    def _expected_bytes(self) -> int:
        return (self._record.trainable_parameters or 0) * _BYTES_PER_PARAMETER // self._world.size + 1

    def get_ready(self) -> None:
        """Have the memory for the first save made ready in the background. Later calls do nothing."""
        if self._thread is None:
            self._start(lambda: self._stage.reserve(self._expected_bytes))

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:  # Raised in the training thread, at its next step or when it ends.
                self._failure = error

        # A daemon, so that a second Ctrl-C ends the process even while the store is down.
        self._thread = threading.Thread(target=run, name="checkpoint", daemon=True)
        self._thread.start()

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.raise_failure()

    def save(self, progress: Progress, *, only_as_best: bool) -> None:
        self._wait()
        started = time.monotonic()
        state = self._state.collect()
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        scalars = {name: value for name, value in state.items() if name not in tensors}
        save_together(tensors, self._stage, self._world.group, self._state.planner())
        scalars["progress"] = asdict(progress)

        def store() -> None:
            self._store(scalars, only_as_best)
            self._timed_seconds = time.monotonic() - started

        self._start(store)

    def _store(self, scalars: dict[str, Any], only_as_best: bool) -> None:
        checkpoint = Checkpoint(self._folder, self._record.run_id, scalars["progress"]["step"])
        stage, staged = self._stage, memoryview(self._stage.content)
        for tensor in stage.index.tensors.values():
            for chunk in tensor.chunks:
                chunk.xxh128 = checksum(staged[chunk.start : chunk.start + chunk.length])
        outcome: tuple[str, StoredFile, Index] | ToolkitError
        try:
            outcome = stage.file, self._write(checkpoint, stage.file, stage.content), stage.index
        except ToolkitError as error:
            outcome = error
        files, indices = {}, []
        for rank_outcome in self._thread_world.gather(outcome):
            if isinstance(rank_outcome, ToolkitError):
                raise rank_outcome
            files[rank_outcome[0]] = rank_outcome[1]
            indices.append(rank_outcome[2])
        if self._writer is not None:
            files[INDEX] = self._write(checkpoint, INDEX, Index.merged(indices).model_dump_json().encode())
            files[SCALARS] = self._write(checkpoint, SCALARS, json.dumps(scalars, indent=2).encode())
            best_step = scalars["progress"]["best_step"]
            self._writer.commit(checkpoint, files, best_step=best_step, only_as_best=only_as_best)
            self._writer.rotate(self._retention)

    def _write(self, checkpoint: Checkpoint, file: str, content: Content) -> StoredFile:
        def write() -> StoredFile:
            # After an outage, another launch may have the run, and a complete checkpoint of this very step.
            confirm_claim(self._folder, self._claim)
            return checkpoint.write(file, content)

        return patiently(write, self._folder.location, f"Saving {checkpoint.name}")
