"""The part of `check`, `prepare` and `submit` that needs torch, and how it is handed to a site's environment."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from toolkit.errors import Problem
from toolkit.launch.slurm.entrance import Entrance, answer_in
from toolkit.launch.slurm.probe import MARK
from toolkit.planning.findings import Findings
from toolkit.planning.target import Target
from toolkit.recipe.frozen import FrozenRecipe


@dataclass(frozen=True)
class Task:
    recipe: FrozenRecipe
    target: Target | None = None
    """Check and plan for this first."""
    has_gpus: bool = True
    prepares: Literal["all", "model", None] = None
    """`model` leaves the corpus to a job array."""
    shard: tuple[int, int] | None = None
    restart: bool = False
    force: bool = False
    is_offline: bool = False
    """Whether the compute nodes are."""
    is_cut_off: bool = False
    """No connection may be made, as on an offline compute node."""


def perform_in(entrance: Entrance, task: Task, toolkit: tuple[str, ...] | None = None) -> Findings:
    """Through the very `toolkit` that the job will find, unless another is given."""
    if entrance.leads_nowhere and not task.is_cut_off and toolkit is None:
        return _perform(task)
    question = TypeAdapter(Task).dump_json(task).decode()
    command = [*(toolkit or ["toolkit"]), "site-task"]
    result = entrance.run(command, question, offline=task.is_cut_off, shows_progress=True)
    if (answer := answer_in(result)) is not None:
        return TypeAdapter(Findings).validate_python(answer)
    cause = f"The toolkit in the site's environment ended with status {result.returncode}; its words are above."
    remedy = "See that it is this version, and that `toolkit check` runs in `toolkit shell`."
    if result.returncode in (-9, 137):
        cause = "The work was killed, as login nodes do with what takes too much memory or time."
        remedy = "Run the command again, which continues it, or tokenise in jobs with `submit --prepare-jobs N`."
    return Findings(problems=[Problem("--site", cause, remedy)])


def serve() -> None:
    """The other end of `perform_in`."""
    task = TypeAdapter(Task).validate_json(sys.stdin.read())
    if task.is_cut_off:
        sys.addaudithook(_refuse_connections)
    findings = TypeAdapter(Findings).dump_python(_perform(task), mode="json")
    print(f"\n{MARK}{json.dumps(findings)}")


@contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name, value in variables.items() if name and os.environ.get(name) != value}
    os.environ.update({name: variables[name] for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _perform(task: Task) -> Findings:
    # Libraries, and the functions that a recipe names as sources, may print.
    with redirect_stdout(sys.stderr):
        from toolkit.workflows.site_work import perform

        return perform(task)


def _refuse_connections(event: str, arguments: tuple[object, ...]) -> None:
    """A network namespace would be stricter, but few login nodes let a user make one."""
    is_local = event == "socket.connect" and not isinstance(arguments[1], tuple)
    if event in ("socket.connect", "socket.getaddrinfo") and not is_local:
        raise ConnectionError("the site's compute nodes are offline")
