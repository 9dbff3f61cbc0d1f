"""The failures that are explained to the user in one message, without a traceback."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong. `place` is a recipe key, a flag, or a file with its line."""

    place: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}\n  {self.remedy}"


class ToolkitError(Exception):
    """A failure whose place, cause and remedy are known. `more` holds further problems found with it."""

    exit_status = 1

    def __init__(self, place: str, cause: str, remedy: str, more: Sequence[Problem] = ()) -> None:
        # All arguments go to the base class so that the error survives pickling between processes.
        super().__init__(place, cause, remedy, more)
        self.problems = [Problem(place, cause, remedy), *more]

    @classmethod
    def of(cls, problems: Sequence[Problem]) -> Self:
        first, *more = problems
        return cls(first.place, first.cause, first.remedy, more)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class InputError(ToolkitError):
    """The recipe, the data or the command line is wrong."""

    exit_status = 2


class RunError(ToolkitError):
    """The input was fine, and the run still could not go on."""
