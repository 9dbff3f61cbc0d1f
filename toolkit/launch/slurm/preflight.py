"""What SLURM would refuse, traced to the settings that cause it.

`sbatch --test-only` is the judge, since accounts, QOS and plugins change a partition's limits in ways that no listing
shows. But it gives one reason and often names nothing, so the options are put to it again without the suspects.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches

from toolkit.errors import Problem
from toolkit.launch.slurm.scheduler import Options, Refusal, as_arguments, ask, objection
from toolkit.recipe.site import LoadedSite

_EMPTY_JOB = "#!/bin/sh\n"
# Many sites refuse every job that lacks one of these, so they are the last to be taken away.
_ESSENTIAL = ("reservation", "qos", "partition", "account")
_KEYS = {"nodes": "nodes", "time": "time", "gres": "gpus_per_node", "ntasks-per-node": "tasks"}
_VARIABLES = {name: f"SBATCH_{name.upper()}" for name in _ESSENTIAL} | {"time": "SBATCH_TIMELIMIT"}
_CAPACITY = {
    "time": ("%l", "The partition allows {}. Ask for less: the job requeues itself until the run is finished."),
    "nodes": ("%D", "Ask for fewer. The partition's nodes: {}."),
    "gres": ("%G", "Ask for what one node has: {}."),
    "cpus-per-task": ("%c", "Ask for fewer. The CPUs of a node, which its tasks share: {}."),
    "mem": ("%m", "Ask for less, or for 0, which is all. The megabytes of a node: {}."),
    "constraint": ("%f", "The nodes' features: {}."),
}


def exported_options(environment: Mapping[str, str]) -> dict[str, str]:
    """What the user's SBATCH_ variables ask for. They win over a script's own options."""
    return {name: environment[variable] for name, variable in _VARIABLES.items() if environment.get(variable)}


def refused_options(loaded: LoadedSite, options: Options, environment: Mapping[str, str]) -> list[Problem]:
    exported = exported_options(environment)
    environment = {name: value for name, value in environment.items() if name not in _VARIABLES.values()}
    remaining, problems = {**options, **exported}, list[Problem]()
    while words := objection(_EMPTY_JOB, remaining, environment):
        if not problems and (silence := _silence()):
            return [silence]
        name = _culprit(remaining, words, environment)
        if name is None:
            remedy = "See the site's guide to jobs, and add what it asks for under `sbatch` in the profile."
            return problems or [Problem(str(loaded.path), f"SLURM refuses the job: {words}", remedy)]
        value = remaining.pop(name)
        place = f"${_VARIABLES[name]}" if name in exported else _place(loaded, name)
        (option,) = as_arguments({name: value})
        problem = Problem(place, f"SLURM refuses {option}: {words}", _remedy(name, remaining.get("partition")))
        if all(earlier.place != place for earlier in problems):
            problems.append(problem)
            # The other options are best judged against the partition that was most likely meant.
            if name == "partition" and (meant := get_close_matches(value or "", _partitions(), n=1)) not in (
                [],
                [value],
            ):
                remaining[name] = meant[0]
    return problems


def _silence() -> Problem | None:
    try:
        ask("sinfo", "--noheader")
    except Refusal as refusal:
        return Problem("sbatch", f"SLURM does not answer: {refusal.words}", "Use a login node of the cluster.")
    return None


def _culprit(options: Options, words: str, environment: Mapping[str, str]) -> str | None:
    """The option without which SLURM says something else. They go for good, since two may earn the same words."""
    rest = dict(options)
    for name in _suspects(options, words):
        del rest[name]
        if objection(_EMPTY_JOB, rest, environment) != words:
            return name
    return None


def _suspects(options: Options, words: str) -> Iterator[str]:
    named = [name for name in options if re.search(rf"(?<![\w-])(--)?{re.escape(name)}\b", words, re.IGNORECASE)]
    # A limit "of the partition" is no fault of the partition.
    named = [name for name in named if name not in _ESSENTIAL or "invalid" in words.lower()]
    others = [name for name in options if name not in _ESSENTIAL and name not in _KEYS]
    ours = [name for name in ("gres", "time", "nodes", "ntasks-per-node", *_ESSENTIAL) if name in options]
    yield from dict.fromkeys([*named, *others, *ours])


def _place(loaded: LoadedSite, name: str) -> str:
    if name == "gres" and loaded.site.sbatch.get(name):
        return loaded.place("sbatch.gres")
    return loaded.place(_KEYS.get(name, f"sbatch.{name}"))


def _remedy(name: str, partition: str | None) -> str:
    if name == "partition":
        return f"The partitions: {', '.join(_partitions())}."
    if name == "reservation":
        names = re.findall(r"ReservationName=(\S+)", _answer("scontrol", "--oneliner", "show", "reservation"))
        return f"The reservations: {', '.join(names)}." if names else "There is no reservation now, so remove it."
    if name in _CAPACITY:
        field, remedy = _CAPACITY[name]
        partition = partition or "".join(re.findall(r"(\S+)\*", _answer("sinfo", "--noheader", "--format=%P")))
        if found := _answer("sinfo", "--noheader", "--exact", f"--partition={partition}", f"--format={field}").split():
            return remedy.format(" or ".join(found).replace("(null)", "none"))
    return "Correct it or remove it. `man sbatch` has the options, and the site's guide the values."


def _partitions() -> list[str]:
    return _answer("sinfo", "--noheader", "--format=%R").split()


def _answer(*command: str) -> str:
    """A remedy can do without it."""
    with suppress(Refusal):
        return ask(*command)
    return ""
