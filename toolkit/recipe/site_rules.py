"""What a site profile may not say although its types are right."""

import re
from collections.abc import Iterator
from contextlib import suppress

from toolkit.errors import InputError
from toolkit.recipe.devices import device_type
from toolkit.recipe.duration import seconds_in
from toolkit.recipe.site_values import variables_in
from toolkit.recipe.tree import Findings, Key, Node

LOG_OPTIONS = ("output", "error")
LOG_FIELDS = {"j": "SLURM_JOB_ID", "x": "SLURM_JOB_NAME", "u": "SLURM_JOB_USER", "N": "SLURMD_NODENAME"}
"""The `%` fields of a log's name, and the variables that a job finds them in."""

_Complaint = tuple[Key, str, str]

_LONGEST_WARNING = 65535  # sbatch's own bound.
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY|ACCESS_KEY_ID)$", re.IGNORECASE)
_OWNED = {
    option: remedy
    for options, remedy in {
        "nodes": "Write `nodes` at the top level.",
        "time": "Write `time` at the top level.",
        "gpus gpus-per-node gpus-per-task gpus-per-socket": "Write `gpus_per_node`; a type goes in `gres: gpu:TYPE`.",
        "ntasks ntasks-per-node ntasks-per-gpu": "Write `tasks: per-node` or `tasks: per-gpu` at the top level.",
        "signal": "Write `warning: 10min` at the top level.",
        "requeue no-requeue": "Write `requeue: true` or `false` at the top level.",
        "open-mode": "Remove it: a log is always appended to, so that a requeued job keeps it.",
        "array wrap": "Remove it: the script trains one run.",
        "container-image container-mounts": "Write `container: {runtime: pyxis, image: ..., binds: [...]}`.",
    }.items()
    for option in options.split()
}


def check_site(root: Node, findings: Findings) -> None:
    for rule in (_sbatch, _env, _environment, _gpus, _warning, _binds):
        for key, cause, remedy in rule(root):
            findings.add(root.locate(key), cause, remedy, doubts=key)


def _texts(root: Node, key: str) -> dict[str, str]:
    """Whatever has another type is the schema's to report."""
    mapping = root.get(key)
    return {name: text for name, text in mapping.items() if isinstance(text, str)} if isinstance(mapping, dict) else {}


def _sbatch(root: Node) -> Iterator[_Complaint]:
    for name, text in _texts(root, "sbatch").items():
        key, proper = ("sbatch", name), name.lstrip("-").replace("_", "-").lower()
        if proper in _OWNED:
            yield key, "The script sets this option itself.", _OWNED[proper]
        elif not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            remedy = f"Write `{proper}`." if re.fullmatch(r"[a-z][a-z0-9-]+", proper) else "Write one like `partition`."
            yield key, "This is not the name of a long option.", remedy
        elif name in LOG_OPTIONS:
            if unknown := [field for field in re.findall(r"%.?", text) if field[1:] not in (*LOG_FIELDS, "%")]:
                yield key, f"`{unknown[0]}` is not supported in a log's name.", "Use %j, %x, %u, %N or %%."
        elif not text.isprintable():
            yield key, "An #SBATCH line cannot hold a line break or another control character.", "Remove it."
        elif variables_in(text):
            remedy = f"Write the value out, or leave it out and give it as `sbatch --{name}=...`."
            yield key, "sbatch does not expand variables in a script's options.", remedy
        elif name == "gres" and re.search(r"(^|,)gpu(:[^,]*)?:\d+(,|$)", text):
            yield key, "The number of GPUs belongs in `gpus_per_node`.", "Write `gres: gpu:TYPE`, or remove it."


def _env(root: Node) -> Iterator[_Complaint]:
    for name, text in _texts(root, "env").items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            yield ("env", name), "This is not a variable's name.", "Use letters, digits and `_`."
        elif _SECRET_NAME.search(name) and not re.fullmatch(r"|\$\w+|\$\{\w+\}|[01]|true|false", text):
            remedy = "Remove it, and export it in the shell that submits: the job inherits it."
            yield ("env", name), "This looks like a secret, and it would be written to the script.", remedy


def _environment(root: Node) -> Iterator[_Complaint]:
    if root.get("uv") is not None:
        for other in ("activate", "conda"):
            if root.get(other) is not None:
                yield ("uv",), f"`{other}` names another Python environment.", "Keep one of them."


def _gpus(root: Node) -> Iterator[_Complaint]:
    if isinstance(name := root.get("gpu"), str):
        try:
            device_type(name)
        except InputError as error:
            yield ("gpu",), error.problems[0].cause, error.problems[0].remedy
    if root.get("tasks") == "per-gpu" and root.get("gpus_per_node") == 0:
        yield ("tasks",), "There is no GPU to give a task to.", "Write `per-node`, or raise gpus_per_node."


def _warning(root: Node) -> Iterator[_Complaint]:
    with suppress(ValueError):
        if isinstance(warning := root.get("warning"), str) and seconds_in(warning) > _LONGEST_WARNING:
            yield ("warning",), "SLURM warns at most 18 hours ahead.", "Shorten it."


def _binds(root: Node) -> Iterator[_Complaint]:
    binds = root.get("container.binds")
    for index, bind in enumerate(binds if isinstance(binds, list) else []):
        key = ("container", "binds", index)
        if not isinstance(bind, str):
            continue
        if not re.fullmatch(r"[/$~][^:]*(:[/$~][^:]*(:r[ow])?)?", bind):
            yield key, "This is not `PATH`, `PATH:INSIDE` or `PATH:INSIDE:ro`.", "Use absolute paths without colons."
        elif "," in bind and root.get("container.runtime") == "pyxis":
            yield key, "Pyxis splits its mounts at commas.", "List each folder by itself, or bind one further up."
