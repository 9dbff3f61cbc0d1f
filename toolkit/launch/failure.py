"""Why a process failed, in a form that can travel to whoever prints it."""

import signal
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, replace

from pydantic import BaseModel

from toolkit.errors import InputError, Problem, RunError, ToolkitError
from toolkit.runs.cause import correct_reason, is_lost_peer
from toolkit.runs.folder import RunFolder
from toolkit.runs.patience import describe
from toolkit.runs.record import timestamp
from toolkit.storage import without_secrets

CONTINUE = "The same command continues from the last checkpoint."


class Interrupted(RunError):
    """A signal ended the launch without a save. Nothing had gone wrong."""


class Failure(BaseModel):
    problems: list[Problem]
    is_input: bool = False
    is_echo: bool = False
    """Most likely a mere consequence of another process's failure."""
    is_interruption: bool = False
    traceback: str = ""

    @classmethod
    def saying(cls, place: str, cause: str, remedy: str, *, is_input: bool = False) -> "Failure":
        return cls(problems=[Problem(place, cause, remedy)], is_input=is_input)

    @classmethod
    def of(cls, error: BaseException, who: str) -> "Failure":
        if isinstance(error, ToolkitError):
            problems = [Problem(*map(_printable, astuple(problem))) for problem in error.problems]
            is_input = isinstance(error, InputError)
            is_echo = not is_input and is_lost_peer(f"{error} {error.__cause__!r}")
            return cls(problems=problems, is_input=is_input, is_echo=is_echo)
        whole = _printable("".join(traceback.format_exception_only(error)))
        summary = whole.partition("\n")[0]
        if is_lost_peer(whole):
            cause = f"It lost contact with another process: {summary}"
            return cls(
                problems=[Problem(who, cause, f"Check the other nodes and the network. {CONTINUE}")], is_echo=True
            )
        problem = Problem(who, summary, f"The traceback is above. {CONTINUE}")
        return cls(problems=[problem], traceback=_printable("".join(traceback.format_exception(error))))

    @classmethod
    def of_exit(cls, who: str, code: int | None) -> "Failure":
        """For a process that ended without saying why. A negative `code` is a signal."""
        if code == -signal.SIGKILL:
            return cls.saying(
                who,
                "It was killed by SIGKILL, which usually means that the machine or the job ran out of host memory.",
                "Ask for more memory, start fewer processes, lower training.per_device_train_batch_size or "
                f"training.dataloader_num_workers, or shard with parallel.strategy=fsdp. {CONTINUE}",
            )
        if code is not None and code < 0:
            names = {number.value: number.name for number in signal.Signals}
            cause = f"It was killed by {names.get(-code, f'signal {-code}')}."
        else:
            cause = "It ended before its work was done" + (f", with status {code}." if code else ".")
        return cls.saying(who, cause, f"Anything that it printed is above. {CONTINUE}")

    def on(self, node: str) -> "Failure":
        problems = [replace(problem, place=f"{node}: {problem.place}") for problem in self.problems]
        return self.model_copy(update={"problems": problems})

    def as_error(self) -> ToolkitError:
        kind = InputError if self.is_input else Interrupted if self.is_interruption else RunError
        return kind.of(self.problems)


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    """`failures` are in the order in which they became known."""
    return min(failures, key=lambda failure: failure.is_echo, default=None)


@contextmanager
def recording_cause(output_dir: str) -> Iterator[None]:
    """Around a launch: the run's `reason` becomes the first cause, which rank 0 may not have learnt."""
    started = timestamp()
    try:
        yield
    except ToolkitError as error:
        if not isinstance(error, Interrupted):
            with suppress(Exception):  # The store's own trouble must not hide the failure.
                correct_reason(RunFolder(output_dir), describe(error), since=started)
        raise


def _printable(text: str) -> str:
    """File names may hold bytes that are no text, and that JSON cannot carry."""
    return without_secrets(text).encode(errors="backslashreplace").decode()
