"""Asynchronous saves: training waits for a copy to host memory, and a thread does the rest."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import torch

from toolkit.errors import ToolkitError
from toolkit.runs.checkpoints import Checkpoint, Retention, StoredFile, checksum
from toolkit.runs.folder import RunFolder
from toolkit.runs.patience import patiently
from toolkit.runs.record import RunRecord
from toolkit.runs.writer import RunWriter
from toolkit.training.checkpoint.layout import INDEX, SCALARS, Index, data_file
from toolkit.training.checkpoint.staging import Stage
from toolkit.training.checkpoint.state import TrainingState
from toolkit.training.progress import Progress
from toolkit.training.world import World
from toolkit.upstream.dcp import save_together

# Until a save has been timed: a weight and two moments in fp32, written at a cautious 100 MB/s.
_SECONDS_PER_PARAMETER = 12 / 100e6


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
        self.seconds = (record.trainable_parameters or 0) * _SECONDS_PER_PARAMETER / world.size
        """How long the last save took, from start to finish."""
        self._state = state
        self._folder = folder
        self._writer = writer
        self._retention = retention
        self._world = world
        self._thread_world = world.for_another_thread()
        self._stage = Stage(data_file(world.rank))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._in_flight: Future[None] | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # After another failure a peer may be gone, and the save would wait for it for ever.
        self._thread.shutdown(wait=kind is None or issubclass(kind, ToolkitError))
        if kind is None:
            self.raise_failure()

    def raise_failure(self) -> None:
        if self._in_flight is not None and self._in_flight.done():
            self._in_flight.result()

    def save(self, progress: Progress, *, only_as_best: bool) -> None:
        if self._in_flight is not None:
            self._in_flight.result()
        started = time.monotonic()
        state = self._state.collect()
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        scalars = {name: value for name, value in state.items() if name not in tensors}
        save_together(tensors, self._stage, self._world.group)
        scalars["progress"] = asdict(progress)
        self._in_flight = self._thread.submit(self._store, scalars, only_as_best, started)

    def _store(self, scalars: dict[str, Any], only_as_best: bool, started: float) -> None:
        checkpoint = Checkpoint(self._folder, scalars["progress"]["step"])
        stage = self._stage
        for tensor in stage.index.tensors.values():
            for chunk in tensor.chunks:
                chunk.xxh128 = checksum(stage.content[chunk.start : chunk.start + chunk.length])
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
            self._writer.commit(checkpoint, files, self._retention, best_step=best_step, only_as_best=only_as_best)
        self.seconds = time.monotonic() - started

    def _write(self, checkpoint: Checkpoint, file: str, content: bytes | memoryview) -> StoredFile:
        return patiently(lambda: checkpoint.write(file, content), self._folder.location, f"Saving {checkpoint.name}")
