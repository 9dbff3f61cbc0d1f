"""The one process that writes a run: its state, its metrics, and the completion of its checkpoints."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit.console import say, warn
from toolkit.errors import RunError
from toolkit.runs.access import reaching
from toolkit.runs.cause import reason_for
from toolkit.runs.checkpoints import Checkpoint, Retention, StoredFile, list_checkpoints, rotate
from toolkit.runs.folder import PARTIAL, STOP_REQUEST, RunFolder
from toolkit.runs.lease import Lease
from toolkit.runs.metrics import MetricsLog
from toolkit.runs.patience import describe, patiently
from toolkit.runs.record import MODEL, RECIPE, RunRecord, State, write_record
from toolkit.runs.samples import Sample, SampleLog

SET_ASIDE = "set-aside"


class RunWriter:
    """Holds the run's lease until its context ends. Threads do the routine, so a slow store never holds up a step."""

    def __init__(self, folder: RunFolder, setup: Mapping[str, bytes] | None = None) -> None:
        self.folder = folder
        self._setup = setup or {}
        self.stop_requested = False
        self._is_new = not folder.is_remote and not Path(folder.path()).exists()
        self._record: RunRecord | None = None
        self._stored_record: RunRecord | None = None
        self._metrics: MetricsLog | None = None
        self._samples: SampleLog | None = None
        self._lost: RunError | None = None
        self._failing: set[Callable[[], None]] = set()
        self._storing = threading.RLock()
        self._closed = threading.Event()
        with reaching(folder):
            self.lease = Lease(folder)
            for name in folder.entries():
                if name == STOP_REQUEST or name.startswith(PARTIAL):
                    folder.remove(name)
        # Apart, since a long log or a checkpoint's completion must not delay a renewal.
        chores = (self._beat, self._store_progress)
        self._threads = [threading.Thread(target=self._repeat, args=(chore,), daemon=True) for chore in chores]
        for thread in self._threads:
            thread.start()

    @property
    def record(self) -> RunRecord:
        assert self._record is not None, "begin() comes first"
        return self._record

    def begin(self, record: RunRecord, recipe_text: str, step: int, best_step: int | None) -> None:
        """Go on from `step`, with the record's last attempt. Until this call nothing of an existing run is changed."""
        record.attempts[-1].first_step = step
        update = {"state": "running", "reason": None, "step": step, "saved_step": step, "best_step": best_step}
        record.saved_steps = [saved for saved in record.saved_steps if saved <= step]
        self._record = record.model_copy(update=update | ({"eval_loss": None} if record.step > step else {}))
        # The attempt is recorded before anything is moved, so no two share this folder.
        aside = RunFolder(f"{self.folder.location}/{SET_ASIDE}/attempt-{len(record.attempts)}")

        def start() -> None:
            self._store(durable=False)
            self.folder.write(RECIPE, recipe_text.encode())
            for name, content in self._setup.items():
                self.folder.write(name, content)
            self._metrics = MetricsLog(self.folder, step)
            self._samples = SampleLog(self.folder, step)
            # Make way for the steps that will be saved again. Damage is kept for inspection; a torn save is not.
            for checkpoint in list_checkpoints(self.folder, record.run_id):
                if checkpoint.step > step and checkpoint.was_completed():
                    self._set_aside(checkpoint.name, aside)
                elif checkpoint.step > step:
                    checkpoint.remove()
            # Left in place, it would pass for the result of the longer run.
            if self.record.model_step is not None and self.folder.entries(MODEL):
                self._set_aside(MODEL, aside)
            self.record.model_step = None
            self._store(durable=False)

        self._patiently(start, "Starting the run")

    def _set_aside(self, name: str, aside: RunFolder) -> None:
        self.folder.move([name], aside)
        say(f"{name} was moved to {aside.location}/{name}.")

    def advance(self, step: int) -> None:
        if self._lost:
            raise self._lost
        self.record.step = step

    def log(self, entry: Mapping[str, Any]) -> None:
        assert self._metrics is not None, "begin() comes first"
        self._metrics.append(entry)
        self.record.eval_loss = entry.get("eval_loss", self.record.eval_loss)
        # Whatever cannot be written now is left to a thread, and a checkpoint waits for it.
        if not self.folder.is_remote and self.lease.is_fresh and self._storing.acquire(blocking=False):
            try:
                with suppress(OSError):
                    self._metrics.flush(durable=False)
            finally:
                self._storing.release()

    def log_samples(self, samples: Iterable[Sample]) -> None:
        assert self._samples is not None, "begin() comes first"
        self._samples.add(samples)

    def commit(
        self, checkpoint: Checkpoint, files: Mapping[str, StoredFile], *, best_step: int | None, only_as_best: bool
    ) -> None:
        """Complete a checkpoint whose files are all written."""

        def complete() -> None:
            # A checkpoint promises that the log up to its step is there too.
            self._store(durable=True)
            checkpoint.commit(files, only_as_best=only_as_best)
            self.record.saved_step, self.record.best_step = checkpoint.step, best_step
            self.record.saved_steps = sorted({*self.record.saved_steps, checkpoint.step})
            self._store(durable=False)

        self._patiently(complete, f"Completing {checkpoint.name}")

    def rotate(self, retention: Retention) -> None:
        def remove_expired() -> None:
            self.lease.confirm()
            rotate(self.folder, self.record, retention)

        patiently(remove_expired, self.folder.location, "Removing old checkpoints")

    def end(self, state: State, reason: str | None, model_step: int | None = None) -> None:
        with self._storing:
            self.record.state, self.record.reason, self.record.model_step = state, reason, model_step
        self._patiently(lambda: self._store(durable=True), "Recording the run's state")

    def __enter__(self) -> "RunWriter":
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        """Give the run up. Trouble with the store is only reported here, so that it cannot hide `failure`."""
        self._closed.set()
        try:
            for thread in self._threads:
                thread.join()
            self.lease.confirm()
            if self._record is not None and self.record.state == "running":
                self.record.state = "failed" if isinstance(failure, Exception) else "interrupted"
                self.record.reason = reason_for(self.folder, failure) if failure else None
                self._store(durable=True)
            self.folder.remove(STOP_REQUEST)
            self.folder.remove(self.lease.claim)
            if self._is_new:
                self.folder.remove_if_empty()
        except Exception as error:
            if not isinstance(error, RunError):
                warn(f"The run's last state could not be written: {describe(error)}")
        finally:
            self.lease.forget()

    def _patiently(self, action: Callable[[], None], doing: str) -> None:
        def attempt() -> None:
            with self._storing:
                self.lease.confirm()
                action()

        patiently(attempt, self.folder.location, doing)

    def _store(self, *, durable: bool) -> None:
        with self._storing:
            if self._metrics is not None:
                self._metrics.flush(durable=durable)
            if self._samples is not None:
                self._samples.flush(durable=durable)
            if self._record is not None and (record := self._record.model_copy()) != self._stored_record:
                write_record(self.folder, record)
                self._stored_record = record

    def _beat(self) -> None:
        self.stop_requested |= self.folder.read(STOP_REQUEST) is not None
        self.lease.renew()

    def _store_progress(self) -> None:
        with self._storing:
            if self.lease.is_fresh:
                self._store(durable=False)

    def _repeat(self, chore: Callable[[], None]) -> None:
        while not self._closed.wait(3 if self.folder.is_remote else 1) and not self._lost:
            try:
                chore()
                self._failing.discard(chore)
            except RunError as error:
                self._lost = error
            except Exception as error:  # An outage ends the run only when it outlasts a checkpoint's patience.
                if not self._failing and not self._closed.is_set():
                    warn(f"{self.folder.location} cannot be written ({describe(error)}). Training goes on.")
                self._failing.add(chore)
