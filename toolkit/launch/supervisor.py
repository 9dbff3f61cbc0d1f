"""Our own launcher: prepare once, start the workers through `accelerate launch`, and see them to their end."""

import math
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from toolkit.console import say
from toolkit.errors import Problem
from toolkit.launch.configs import accelerate_config
from toolkit.launch.crew import Crew
from toolkit.launch.failure import CONTINUE, Failure
from toolkit.launch.layout import Layout, threads_for_each
from toolkit.launch.nodes.peers import Meeting, Peers, meet
from toolkit.launch.processes import PAUSE_SIGNALS, wait_until
from toolkit.launch.roles import ACCELERATE, PREPARATION, WORKER, Job, run_accelerate, run_preparation, run_worker

_GRACE_SECONDS = 15.0
_PARTING_SECONDS = 2.0  # Even an interrupted node stays this long, so that the others learn why it left.


def launch(job: Job, layout: Layout, *, timeout: float) -> None:
    """Return once the run is finished or paused, or raise the first cause. Nodes have `timeout` seconds to arrive."""
    with ExitStack() as stack:
        signals = stack.enter_context(_recording_signals())
        peers = stack.enter_context(meet(layout, timeout))
        crew = Crew({PREPARATION: partial(run_preparation, job), WORKER: partial(run_worker, job)})
        failure = _Supervisor(job, layout, stack.enter_context(closing(crew)), peers, signals).run()
    if failure is not None:
        if failure.traceback:
            say(failure.traceback.rstrip())
        raise failure.as_error()
    if layout.node_rank:
        say(f"Node {layout.node_rank} is done. Node 0 says where the run stands.")


@contextmanager
def _recording_signals() -> Iterator[list[signal.Signals]]:
    heard: list[signal.Signals] = []
    before = {
        each: signal.signal(each, lambda number, _: heard.append(signal.Signals(number))) for each in PAUSE_SIGNALS
    }
    try:
        yield heard
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Supervisor:
    def __init__(self, job: Job, layout: Layout, crew: Crew, peers: Peers, signals: list[signal.Signals]) -> None:
        self._job = job
        self._layout = layout
        self._crew = crew
        self._peers = peers
        self._signals = signals
        self._is_pausing = False
        self._interruption: Failure | None = None

    def run(self) -> Failure | None:
        has_succeeded = self._train()
        interruption = self._interruption  # A later one only cuts the ending short, and must not hide its cause.
        if not has_succeeded:
            self._peers.raise_alarm()
            self._wait(self._has_settled, _GRACE_SECONDS)
        cause = self._crew.end()
        failure = interruption or cause
        self._peers.report(failure)
        self._wait(self._peers.has_verdict)
        wait_until(self._peers.has_verdict, _PARTING_SECONDS)
        return self._peers.verdict() if self._peers.has_verdict() else failure or self._interruption

    def _train(self) -> bool:
        self._crew.start(PREPARATION, {})
        if not self._proceed_when(lambda: self._crew.has_exited(PREPARATION)):
            return False
        self._peers.say_ready()
        if not self._proceed_when(lambda: self._peers.meeting is not None):
            return False
        assert self._peers.meeting is not None
        self._start_workers(self._peers.meeting)
        return self._proceed_when(lambda: self._crew.has_exited(ACCELERATE))

    def _start_workers(self, meeting: Meeting) -> None:
        config = self._crew.folder / "accelerate.yaml"
        config.write_text(accelerate_config(self._job.parallel, self._layout, meeting.rendezvous))
        arguments = ["--config_file", str(config), *self._crew.arguments(WORKER)]
        self._crew.tasks[ACCELERATE] = partial(run_accelerate, arguments)
        defaults = {"OMP_NUM_THREADS": str(threads_for_each(self._layout.processes))}
        if meeting.interface is not None:
            # Gloo would go by the host's name, which often stands for the loopback address.
            defaults["GLOO_SOCKET_IFNAME"] = meeting.interface
        self._crew.start(ACCELERATE, {name: os.environ.get(name) or value for name, value in defaults.items()})

    def _proceed_when(self, is_done: Callable[[], bool]) -> bool:
        self._wait(lambda: is_done() or self._is_failing())
        return not self._is_failing()

    def _is_failing(self) -> bool:
        return self._interruption is not None or self._crew.is_failing() or self._peers.is_alarmed

    def _has_settled(self) -> bool:
        """Rank 0 gets time to note the failure in the run folder, and the others to tell what went wrong."""
        busy = [worker.hello.rank for worker in self._crew.workers if worker.can_pause and not worker.has_ended]
        return not busy or (0 not in busy and self._crew.knows_cause())

    def _wait(self, is_over: Callable[[], bool], seconds: float = math.inf) -> None:
        wait_until(lambda: self._is_interrupted() or is_over(), seconds)

    def _is_interrupted(self) -> bool:
        """Acts on the signals that have come."""
        while self._signals and self._interruption is None:
            heard = self._signals.pop(0)
            if self._is_pausing:
                if heard == signal.SIGINT:
                    problem = Problem("Ctrl-C", "The run was ended without waiting for a save.", CONTINUE)
                    self._interruption = Failure(problems=[problem], is_interruption=True)
            elif sum(worker.can_pause for worker in self._crew.workers) < self._layout.processes:
                cause, remedy = "The launch was ended before training began.", "Nothing is lost; run the command again."
                self._interruption = Failure(problems=[Problem(heard.name, cause, remedy)], is_interruption=True)
            else:
                self._is_pausing = True
                self._crew.pause()
                say("Saving and pausing. Ctrl-C now ends the run without waiting for that.")
        return self._interruption is not None
