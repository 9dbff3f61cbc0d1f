"""Entering a site's environment on the login node as its job will, to find what is missing or too old."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from toolkit.errors import Problem
from toolkit.launch.slurm import probe
from toolkit.launch.slurm.entrance import NO_PYTHON, Entrance, answer_in, last_words, names_python
from toolkit.launch.slurm.environment import PYTHON
from toolkit.launch.slurm.prerequisites import Survey, check_prerequisites, expanded
from toolkit.recipe.site import LoadedSite

_OLDEST_PYTHON = (3, 11)
_INSTALL = "Install the toolkit there: in `toolkit shell`, run `pip install .` in its checkout."


def survey(loaded: LoadedSite, entrance: Entrance) -> Survey:
    found = check_prerequisites(loaded, entrance)
    if entrance.srun is not None or (found.problems and entrance.site.container):
        return found
    if problems := [*found.problems, *missing_environment(loaded, entrance, found.variables)]:
        return Survey(problems, found.variables)
    if entrance.leads_nowhere:
        return found
    floors = _oldest_versions()
    result = ask_probe(entrance, packages=list(floors))
    if (answer := answer_in(result)) is None:
        cause, remedy = f"Python does not start there:{last_words(result)}", "Mend the environment, or name another."
        return Survey([Problem(_place(loaded, entrance), cause, remedy)], found.variables)
    # Otherwise `toolkit` is this one, whichever Python the modules bring.
    problems = list(_unfit(loaded, entrance, answer, floors)) if names_python(entrance.site) else []
    return Survey(problems, {**found.variables, **answer["variables"]})


def ask_probe(entrance: Entrance, packages: Sequence[str] = (), paths: Sequence[str] = ()) -> CompletedProcess[str]:
    question = json.dumps({"packages": packages, "paths": paths})
    return entrance.run([PYTHON, "-c", Path(probe.__file__).read_text()], question)


def missing_environment(loaded: LoadedSite, entrance: Entrance, variables: Mapping[str, str]) -> Iterator[Problem]:
    """Looked for before it is entered, since uv would make an empty one."""
    site = entrance.site
    for key, text, proof in (("activate", site.activate, ""), ("uv", site.uv, "/pyvenv.cfg")):
        if not (path := text and expanded(text, variables)):
            continue
        is_here = Path(path + proof).is_file()
        if is_here if site.container is None else _is_file_within(entrance, path + proof):
            continue
        if is_here:
            yield Problem(loaded.place(key), f"The container cannot see {path}.", "Add its folder to container.binds.")
        else:
            remedy = "Create it and install the toolkit in it, or correct the path."
            yield Problem(loaded.place(key), f"The Python environment {path} does not exist.", remedy)


def _is_file_within(entrance: Entrance, path: str) -> bool:
    return entrance.changed(**NO_PYTHON).run(["test", "-f", path]).returncode == 0


def _unfit(loaded: LoadedSite, entrance: Entrance, answer: Any, floors: Mapping[str, str]) -> Iterator[Problem]:
    place, container, versions = _place(loaded, entrance), entrance.site.container, answer["versions"]
    what = f"The image {container.image}" if container else "This environment"
    old = [
        f"{name} {versions[name]}, where {floor} or later is needed"
        for name, floor in floors.items()
        if versions[name] and _numbers(versions[name]) < _numbers(floor)
    ]
    if tuple(answer["python"]) < _OLDEST_PYTHON:
        old.insert(0, f"Python {_dotted(answer['python'])}, where {_dotted(_OLDEST_PYTHON)} or later is needed")
    if old:
        remedy = "Use a newer image, and make its environment anew." if container else "Upgrade it, or make it anew."
        yield Problem(
            loaded.place("container.image") if container else place,
            f"{what} is too old: it has {'; '.join(old)}.",
            remedy,
        )
    elif answer["toolkit"] is None:
        yield Problem(place, "There is no `toolkit` command in this environment.", _INSTALL)
    elif missing := [name for name in floors if not versions[name]]:
        yield Problem(place, f"This environment lacks {', '.join(missing)}.", _INSTALL)


def _oldest_versions() -> dict[str, str]:
    """Of the packages that the toolkit always needs."""
    try:
        requirements = metadata.requires("trainer-toolkit") or []
    except metadata.PackageNotFoundError:
        return {}
    floors = (re.fullmatch(r"([\w.-]+)[^;]*?>=([\d.]+)[^;]*", requirement) for requirement in requirements)
    return {floor[1]: floor[2] for floor in floors if floor}


def _numbers(version: str) -> list[int]:
    """An image's build such as 2.9.0a0+50eac81 counts as its release."""
    release = re.match(r"[\d.]*", version)
    return [int(part) for part in re.findall(r"\d+", release[0] if release else "")]


def _dotted(version: Sequence[int]) -> str:
    return ".".join(map(str, version))


def _place(loaded: LoadedSite, entrance: Entrance) -> str:
    keys = (*NO_PYTHON, "container", "modules", "env")
    return loaded.place(next(key for key in keys if getattr(entrance.site, key)))
