"""Feeding a tracker from a thread, so that neither its failure nor its silence reaches training."""

import queue
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, takewhile
from typing import Any, Protocol

from toolkit.console import warn
from toolkit.runs.folder import RunFolder
from toolkit.runs.metrics import newest_first
from toolkit.runs.patience import describe

_IDLE_SECONDS = 1.0


class Tracker(Protocol):
    def open(self, next_step: int) -> int:
        """Begin a launch that will log from `next_step` on. Returns the first step that the tracker wants."""

    def add(self, step: int, scalars: Mapping[str, float]) -> None: ...

    def flush(self) -> None:
        """Store what is due. After a failure it is called again, and must have lost nothing."""

    def finish(self) -> None: ...

    def abandon(self) -> None:
        """Let go of everything at once. It may be called from another thread, and more than once."""


def scalars_of(entry: Mapping[str, Any]) -> dict[str, float]:
    """A line of the log under the names that Trainer's own integrations use."""
    scalars = {
        "eval/loss" if key == "eval_loss" else f"train/{key}": value
        for key, value in entry.items()
        if isinstance(value, int | float) and key not in ("step", "epoch")
    }
    for gpu in entry.get("gpus", ()):
        figures = (name for name in gpu if name not in ("rank", "host", "index"))
        scalars |= {f"gpu_{name}/rank_{gpu['rank']}": gpu[name] for name in figures}
    return scalars


class Courier:
    """Before this launch's steps, it sends those in the log up to `step` that the tracker lacks."""

    def __init__(self, name: str, tracker: Tracker, folder: RunFolder, step: int) -> None:
        self._name = name
        self._tracker = tracker
        self._folder = folder
        self._step = step
        self._entries: queue.SimpleQueue[Mapping[str, Any] | None] = queue.SimpleQueue()
        self._has_warned = self._is_given_up = False
        self._thread = threading.Thread(target=self._run, name="tracker", daemon=True)
        self._thread.start()

    def send(self, entry: Mapping[str, Any]) -> None:
        if not self._is_given_up:
            self._entries.put(entry)

    def close(self, seconds: float) -> None:
        self._entries.put(None)
        try:
            self._thread.join(seconds)
            if self._thread.is_alive():
                self._give_up(f"no answer within {seconds:g} s")
        finally:
            self._tracker.abandon()

    def _run(self) -> None:
        try:
            wanted = self._tracker.open(self._step + 1 if self._step else 0)
            for entry in chain(self._missed(wanted), self._arrivals()):
                # A crash may have undone steps that the tracker has and cannot forget.
                if entry["step"] >= wanted:
                    self._tracker.add(entry["step"], scalars_of(entry))
            self._tracker.finish()
        except Exception as error:  # Whatever a tracker's library raises.
            self._give_up(describe(error))

    def _missed(self, wanted: int) -> list[Mapping[str, Any]]:
        steps: dict[int, dict[str, Any]] = {}
        if self._step:
            for entry, _ in takewhile(lambda line: line[0]["step"] >= wanted, newest_first(self._folder)):
                if entry["step"] <= self._step:
                    steps.setdefault(entry["step"], {}).update(entry)
        return [steps[step] for step in sorted(steps)]

    def _arrivals(self) -> Iterator[Mapping[str, Any]]:
        flushed_at = time.monotonic()
        while not self._is_given_up:
            with suppress(queue.Empty):
                if (entry := self._entries.get(timeout=_IDLE_SECONDS)) is None:
                    return
                yield entry
            if time.monotonic() - flushed_at >= _IDLE_SECONDS:
                self._flush()
                flushed_at = time.monotonic()

    def _flush(self) -> None:
        try:
            self._tracker.flush()
        except Exception as error:
            if not self._has_warned:
                warn(f"{self._name} cannot be written ({describe(error)}). Training goes on, and it is tried again.")
            self._has_warned = True

    def _give_up(self, cause: str) -> None:
        if not self._is_given_up:
            self._is_given_up = True
            warn(f"{self._name} gets no more of this launch ({cause}). The run is unharmed, and its log is complete.")
