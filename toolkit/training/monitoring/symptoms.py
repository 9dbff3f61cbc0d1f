"""Recognising trouble in a run's figures, and saying it in plain words."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from toolkit.training.monitoring.timing import Times

WINDOW_SECONDS = 30.0
"""Hardware is judged over this long, and only what is found twice in a row is reported."""
QUIET_SECONDS = 600.0
_MOST_REPEATS = 3
_IDLE_PERCENT = 50
_THROTTLED_PERCENT = 25
_STARVED_SHARE = 0.2
_SLOW_SHARE = 0.1
_FEWEST_LOSSES, _MOST_LOSSES = 8, 20

Gpu = Mapping[str, Any]
Finding = tuple[str, str]
"""A subject, by which repeats are recognised, and a message."""


class Symptoms:
    """Is given each log's figures, and answers with the warnings that are due."""

    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts
        self._losses: deque[float] = deque(maxlen=_MOST_LOSSES)
        self._window = [Times() for _ in hosts]
        self._gpus: Sequence[Gpu] = ()
        self._suspected: set[str] = set()
        self._repeats: Counter[str] = Counter()
        self._quiet_until: dict[str, float] = {}

    def examine(self, step: int, loss: float, times: Sequence[Times], gpus: Sequence[Gpu]) -> list[str]:
        findings = [*_spike(step, loss, self._losses), *self._examine_hardware(times, gpus)]
        self._losses.append(loss)
        return [told for subject, message in findings if (told := self._tell(subject, message))]

    def _examine_hardware(self, times: Sequence[Times], gpus: Sequence[Gpu]) -> list[Finding]:
        for summed, added in zip(self._window, times, strict=True):
            for name, seconds in vars(added).items():
                vars(summed)[name] += seconds
        self._gpus = gpus or self._gpus
        # A sample that has been judged once is no second witness.
        if self._window[0].total < WINDOW_SECONDS or (self._gpus and not gpus):
            return []
        window, self._window = self._window, [Times() for _ in self._hosts]
        found = [*_starved(window), *_slow_rank(window, self._hosts), *_idle(gpus), *_throttled(gpus)]
        confirmed = [finding for finding in found if finding[0] in self._suspected]
        self._suspected = {subject for subject, _ in found}
        return confirmed

    def _tell(self, subject: str, message: str) -> str | None:
        now = time.monotonic()
        if self._repeats[subject] >= _MOST_REPEATS or now < self._quiet_until.get(subject, now):
            return None
        self._repeats[subject] += 1
        self._quiet_until[subject] = now + QUIET_SECONDS
        return message + " This is the last such warning." * (self._repeats[subject] == _MOST_REPEATS)


def _spike(step: int, loss: float, recent: Sequence[float]) -> Iterator[Finding]:
    """Against the median and its spread, which an earlier spike hardly moves."""
    if len(recent) < _FEWEST_LOSSES:
        return
    usual = median(recent)
    if loss - usual > max(8 * median(abs(earlier - usual) for earlier in recent), 0.15 * usual, 0.2):
        yield (
            "spike",
            f"The loss jumped to {loss:.3f} at step {step:,}, from about {usual:.3f}. If it does not come back down,"
            " look for bad data, or train with a lower training.learning_rate or training.max_grad_norm.",
        )


def _starved(window: Sequence[Times]) -> Iterator[Finding]:
    if (share := median(times.data / times.total for times in window)) > _STARVED_SHARE:
        yield (
            "data",
            f"Training waits for data {share:.0%} of the time."
            " Raise training.dataloader_num_workers, or put the token cache on a faster disk.",
        )


def _slow_rank(window: Sequence[Times], hosts: Sequence[str]) -> Iterator[Finding]:
    """All ranks take equally long over a step. The slow one is that which works while the others wait."""
    if len(window) < 2:
        return
    slowest = max(window, key=lambda times: times.forward + times.data - times.others)
    rank = window.index(slowest)
    rest = [*window[:rank], *window[rank + 1 :]]
    delays = {
        "reads its data more slowly": slowest.data - median(times.data for times in rest),
        "computes more slowly": slowest.forward - median(times.forward for times in rest),
        "begins its steps later": median(times.others for times in rest) - slowest.others,
    }
    if (share := max(delays.values()) / slowest.total) > _SLOW_SHARE:
        # Slow reading makes a rank late as well, and is the more useful thing to say.
        how = next(how for how, delay in delays.items() if delay >= 0.8 * max(delays.values()))
        yield (
            f"rank {rank}",
            f"Rank {rank} on {hosts[rank]} {how} than the others, which wait for it {share:.0%} of the time or more."
            " Look for other programs, a slow disk or a faulty device there, or continue on another node.",
        )


def _idle(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    if idle := [gpu for gpu in gpus if gpu.get("utilization_percent", 100) < _IDLE_PERCENT]:
        least = min(idle, key=lambda gpu: gpu["utilization_percent"])
        yield (
            "idle",
            f"{len(idle)} of {len(gpus)} GPUs mostly idle: {_name(least)} is busy {least['utilization_percent']}%"
            " of the time, where 80% or more is healthy. Raise training.per_device_train_batch_size and"
            " training.dataloader_num_workers, give the job more CPU cores, or use fewer GPUs.",
        )


def _throttled(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    worst = max(gpus, key=lambda gpu: gpu.get("throttled_percent", 0), default={})
    if worst.get("throttled_percent", 0) >= _THROTTLED_PERCENT:
        yield (
            "throttled",
            f"Heat or its power supply slows {_name(worst)} down {worst['throttled_percent']}% of the time."
            " Tell whoever runs that machine, or continue on another.",
        )


def _name(gpu: Gpu) -> str:
    return f"GPU {gpu['index']} on {gpu['host']}" if "index" in gpu else f"the GPU of rank {gpu['rank']}"


def unused_gpus(hosts: Sequence[str], visible: Sequence[int]) -> str | None:
    """`visible` holds the number of GPUs that each rank could use."""
    processes = Counter(hosts)
    for host, count in zip(hosts, visible, strict=True):
        if processes[host] < count:
            return (
                f"{count - processes[host]} of the {count} GPUs on {host} will stay idle, as it runs fewer processes."
                " Start one process for each GPU, or ask for fewer GPUs."
            )
    return None
