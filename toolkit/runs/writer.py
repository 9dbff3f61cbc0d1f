"""The one process that writes a run: its state, its metrics, and the completion of its checkpoints."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from toolkit.console import say, warn
from toolkit.errors import RunError
from toolkit.runs.access import reaching
from toolkit.runs.checkpoints import (
    MANIFEST,
    Checkpoint,
    Retention,
    StoredFile,
    complete_manifests,
    list_checkpoints,
)
from toolkit.runs.folder import PARTIAL, RunFolder
from toolkit.runs.lease import LEASE, Lease
from toolkit.runs.metrics import MetricsLog
from toolkit.runs.patience import describe, patiently
from toolkit.runs.record import RECIPE, RECORD, RunRecord, State, write_record
from toolkit.runs.status import STOP_REQUEST
from toolkit.storage import without_secrets


class RunWriter:
    """Holds the run's lease until its context ends. A thread renews it, so that a slow store never holds up a step."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.stop_requested = False
        self._is_new = not folder.is_remote and not Path(folder.path()).exists()
        self._record: RunRecord | None = None
        self._stored_record: RunRecord | None = None
        self._metrics: MetricsLog | None = None
        self._lost: RunError | None = None
        self._storing = threading.RLock()
        self._closed = threading.Event()
        with reaching(folder):
            self._lease = Lease(folder)
            for name in folder.entries():
                if name == STOP_REQUEST or name.startswith(PARTIAL):
                    folder.remove(name)
        self._heartbeat = threading.Thread(target=self._beat, name="run heartbeat", daemon=True)
        self._heartbeat.start()

    @property
    def record(self) -> RunRecord:
        assert self._record is not None, "begin() comes first"
        return self._record

    def move_aside(self) -> None:
        """Empty the folder into a sibling. The record goes last, so that the folder is a run until it is empty."""
        names = [name for name in self.folder.entries() if name != LEASE and not name.startswith(PARTIAL)]
        if not names:
            return
        base = self.folder.location if self.folder.is_remote else self.folder.path()
        aside = RunFolder(f"{base}.replaced-{datetime.now(UTC):%Y%m%d-%H%M%S}")
        with reaching(aside):
            for name in sorted(names, key=lambda name: name == RECORD):
                self.folder.move(name, aside)
        say(f"The earlier run is now {aside.location}.")

    def begin(self, record: RunRecord, recipe_text: str, step: int, best_step: int | None) -> None:
        """Go on from `step`, with the record's last attempt. Until this call nothing of an existing run is changed."""
        record.attempts[-1].first_step = step
        update = {"state": "running", "reason": None, "step": step, "saved_step": step, "best_step": best_step}
        self._record = record.model_copy(update=update)

        def start() -> None:
            self._store(durable=False)
            self.folder.write(RECIPE, recipe_text.encode())
            self._metrics = MetricsLog(self.folder, step)
            for checkpoint in list_checkpoints(self.folder):
                if checkpoint.step > step:
                    self._clear(checkpoint)

        self._patiently(start, "Starting the run")

    def _clear(self, checkpoint: Checkpoint) -> None:
        """Make way for a step that will be saved again. Damage is kept for inspection; a torn save is not."""
        if MANIFEST in self.folder.entries(checkpoint.name):
            aside = RunFolder(f"{self.folder.location}/damaged-{len(self.record.attempts)}")
            self.folder.move(checkpoint.name, aside)
        else:
            checkpoint.remove()

    def advance(self, step: int) -> None:
        if self._lost:
            raise self._lost
        self.record.step = step

    def log(self, entry: Mapping[str, Any]) -> None:
        assert self._metrics is not None, "begin() comes first"
        self._metrics.append(entry)
        # Whatever cannot be written now is left to the heartbeat, and a checkpoint waits for it.
        if not self.folder.is_remote and self._storing.acquire(blocking=False):
            with suppress(OSError):
                self._metrics.flush(durable=False)
            self._storing.release()

    def commit(
        self,
        checkpoint: Checkpoint,
        files: Mapping[str, StoredFile],
        retention: Retention,
        *,
        best_step: int | None,
        only_as_best: bool,
    ) -> None:
        """Complete a checkpoint whose files are all written, then remove those that have expired."""

        def complete() -> None:
            # A checkpoint promises that the log up to its step is there too.
            self._store(durable=True)
            checkpoint.commit(files, only_as_best=only_as_best)
            self.record.saved_step, self.record.best_step = checkpoint.step, best_step
            self._store(durable=False)
            for step in retention.expired(complete_manifests(self.folder), best_step):
                Checkpoint(self.folder, step).remove()

        self._patiently(complete, f"Completing {checkpoint.name}")

    def end(self, state: State, reason: str | None) -> None:
        self.record.state, self.record.reason = state, reason
        self._patiently(lambda: self._store(durable=True), "Recording the run's state")

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        """Give the run up. Trouble with the store is only reported here, so that it cannot hide `failure`."""
        self._closed.set()
        self._heartbeat.join()
        try:
            self._lease.confirm()
            if self._record is not None and self.record.state == "running":
                self.record.state = "failed" if isinstance(failure, Exception) else "interrupted"
                self.record.reason = without_secrets(describe(failure)) if failure else None
                self._store(durable=True)
            self.folder.remove(STOP_REQUEST)
            self._lease.release()
            if self._is_new and not self.folder.entries():
                Path(self.folder.path()).rmdir()
        except Exception as error:
            if not isinstance(error, RunError):
                warn(f"The run's last state could not be written: {describe(error)}")

    def _patiently(self, action: Callable[[], None], doing: str) -> None:
        def attempt() -> None:
            self._lease.confirm()
            with self._storing:
                action()

        patiently(attempt, self.folder.location, doing)

    def _store(self, *, durable: bool) -> None:
        with self._storing:
            if self._metrics is not None:
                self._metrics.flush(durable=durable)
            if self._record is not None and (record := self._record.model_copy()) != self._stored_record:
                write_record(self.folder, record)
                self._stored_record = record

    def _beat(self) -> None:
        is_failing = False
        while not self._closed.wait(3 if self.folder.is_remote else 1):
            try:
                self._lease.renew()
                self.stop_requested |= self.folder.read(STOP_REQUEST) is not None
                # While a checkpoint is being completed the lease must still be renewed on time.
                if self._storing.acquire(blocking=False):
                    try:
                        self._store(durable=False)
                    finally:
                        self._storing.release()
                is_failing = False
            except RunError as error:
                self._lost = error
                return
            except Exception as error:  # An outage ends the run only when it outlasts a checkpoint's patience.
                if not is_failing:
                    warn(f"{self.folder.location} cannot be written ({describe(error)}). Training goes on.")
                is_failing = True
