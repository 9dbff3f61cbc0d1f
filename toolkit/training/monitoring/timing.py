"""Where one rank's time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from toolkit.training.world import World


@dataclass
class Times:
    """Seconds, since they were last taken."""

    total: float = 0.0
    data: float = 0.0
    others: float = 0.0
    """Spent waiting for the other ranks to begin a step."""
    forward: float = 0.0


class Stopwatch:
    """Never waits for the device: on a GPU it records events, which are read once a loss has been."""

    def __init__(self, world: World) -> None:
        # Passes are timed only to compare the ranks. XLA runs them later, so the host's clock says nothing.
        self._timed_device = world.device.type if world.size > 1 else None
        self._times = Times()
        self._events: list[torch.cuda.Event] = []
        self._taken_at = self._marked_at = time.perf_counter()

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._marked_at = time.perf_counter()
        self._times.data += self._marked_at - start

    def begin_step(self) -> None:
        self._times.others += time.perf_counter() - self._marked_at
        self.begin_forward()

    def begin_forward(self) -> None:
        self._marked_at = time.perf_counter()
        if self._timed_device == "cuda":
            self._record_event()

    def end_forward(self) -> None:
        if self._timed_device == "cuda":
            self._record_event()
        elif self._timed_device == "cpu":
            self._times.forward += time.perf_counter() - self._marked_at

    def _record_event(self) -> None:
        self._events.append(event := torch.cuda.Event(enable_timing=True))
        event.record()

    def settle(self) -> None:
        """The device must have finished every pass so far."""
        pairs = zip(self._events[::2], self._events[1::2], strict=False)
        self._times.forward += sum(start.elapsed_time(end) for start, end in pairs) / 1000
        self._events.clear()

    def take(self) -> Times:
        times, now = self._times, time.perf_counter()
        times.total = now - self._taken_at
        self._times, self._taken_at = Times(), now
        return times
