"""`samples.jsonl`: what the model wrote for the recipe's prompts, one line for each step and prompt."""

import json
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass

from toolkit.runs.folder import RunFolder
from toolkit.runs.metrics import MetricsLog

SAMPLES = "samples.jsonl"


@dataclass(frozen=True)
class Sample:
    step: int
    prompt: str
    text: str
    """The continuation or the answer, without the prompt."""


def read_samples(folder: RunFolder) -> list[Sample]:
    """In the order of their steps. A line that a crash has torn is left out."""
    samples = []
    for line in (folder.read(SAMPLES) or b"").splitlines():
        with suppress(ValueError, LookupError, TypeError):
            entry = json.loads(line)
            samples.append(Sample(int(entry["step"]), str(entry["prompt"]), str(entry["text"])))
    return samples


class SampleLog:
    """Continues after `last_step` as the metrics do, but a run that draws no samples gets no file."""

    def __init__(self, folder: RunFolder, last_step: int) -> None:
        self._folder = folder
        self._log = MetricsLog(folder, last_step, SAMPLES) if SAMPLES in folder.entries() else None
        self._waiting: deque[Sample] = deque()

    def add(self, samples: Iterable[Sample]) -> None:
        """Never waits for the store. Another thread may be flushing."""
        self._waiting.extend(samples)

    def flush(self, *, durable: bool) -> None:
        while self._waiting:
            self._log = self._log or MetricsLog(self._folder, 0, SAMPLES)
            self._log.append(asdict(self._waiting.popleft()))
        if self._log:
            self._log.flush(durable=durable)
