"""Processes that tokenise batches, and that never outlive the process that started them."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor

from toolkit.data.encoding.encoder import Encoder
from toolkit.data.store.shard import Encoded

# Starting processes takes longer than tokenising this much.
_BYTES_BEFORE_WORKERS = 1 << 19
# One process reads for all workers, and cannot feed more than about this many.
_MOST_WORKERS = 32

_encoder: Encoder


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Workers:
    """One single-threaded process per core. Threads would not do, since chat templates run in Python."""

    def __init__(self, encoder: Encoder) -> None:
        self.count = min(usable_cores(), _MOST_WORKERS)
        self._encoder = encoder
        self._pool: ProcessPoolExecutor | None = None
        self._submitted_bytes = 0

    def submit(self, pickled_units: bytes) -> Future[Encoded]:
        self._submitted_bytes += len(pickled_units)
        if self.count == 1 or self._submitted_bytes <= _BYTES_BEFORE_WORKERS:
            return finished(self._encoder.encode(pickle.loads(pickled_units)))
        if self._pool is None:
            # A forked worker shares the loaded tokenizer; a spawned one spends seconds and memory on imports.
            context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            self._pool = ProcessPoolExecutor(self.count, context, _start, (self._encoder, os.getpid()))
        return self._pool.submit(_encode, pickled_units)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def finished(batch: Encoded) -> Future[Encoded]:
    future: Future[Encoded] = Future()
    future.set_result(batch)
    return future


def _start(encoder: Encoder, parent: int) -> None:
    global _encoder
    _encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Ctrl-C reaches the whole process group, and it is for the parent to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _encode(pickled_units: bytes) -> Encoded:
    return _encoder.encode(pickle.loads(pickled_units))
