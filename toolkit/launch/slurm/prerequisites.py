"""What a profile counts on before any Python starts: modules, variables, the image and the binds."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template

from toolkit.errors import Problem
from toolkit.launch.slurm.entrance import NO_PYTHON, Entrance, last_words
from toolkit.recipe.site import Container, LoadedSite, Site
from toolkit.storage import is_url


@dataclass(frozen=True)
class Survey:
    problems: list[Problem]
    variables: Mapping[str, str]
    """As the job will have them, as far as that could be found out."""


def check_prerequisites(loaded: LoadedSite, entrance: Entrance) -> Survey:
    modules = _load_modules(loaded, entrance)
    problems = [*modules.problems, *_unset_variables(loaded, entrance.site, modules.variables)]
    variables = with_profile(loaded.site, modules.variables)
    if container := entrance.site.container:
        problems += missing_files(loaded, container, variables)
        if not problems and entrance.srun is None:
            problems += _failing_container(loaded, entrance)
    return Survey(problems, variables)


def with_profile(site: Site, variables: Mapping[str, str]) -> dict[str, str]:
    """`variables`, and those of the profile's `env` that can be worked out from them."""
    variables = dict(variables)
    for name, text in site.env.items():
        if (value := expanded(text, variables)) is not None:
            variables[name] = value
    return variables


def expanded(text: str, variables: Mapping[str, str]) -> str | None:
    """None if a variable in it has no value."""
    template, variables = Template(re.sub(r"^~(?=/|$)", "${HOME}", text)), {**variables, "PWD": str(Path.cwd())}
    return template.substitute(variables) if all(map(variables.get, template.get_identifiers())) else None


def missing_files(loaded: LoadedSite, container: Container, variables: Mapping[str, str]) -> Iterator[Problem]:
    image, place = expanded(container.image, variables), loaded.place("container.image")
    if image and container.runtime != "docker":
        is_file = image.startswith(("/", ".")) or image.endswith(".sqsh") or container.runtime == "apptainer"
        if is_file and not is_url(image):
            if not Path(image).exists():
                yield Problem(place, f"The image {image} does not exist.", "Build or pull it, or correct the path.")
        elif loaded.site.offline:
            cause = f"The image {image} would be pulled on a compute node, and those are offline."
            yield Problem(place, cause, "Pull it to a file on the login node, and name that file.")
    for index, bind in enumerate(container.binds):
        if (source := expanded(bind.partition(":")[0], variables)) and not Path(source).exists():
            place = loaded.place(f"container.binds[{index}]")
            yield Problem(place, f"{source} does not exist, so it cannot be bound.", "Create it, or remove the bind.")


def _load_modules(loaded: LoadedSite, entrance: Entrance) -> Survey:
    modules = entrance.site.modules

    def load(names: list[str]) -> dict[str, str] | str:
        """The variables with these modules, or the complaint."""
        result = Entrance(Site(modules=names), entrance.environment).run(["env", "-0"])
        pairs = (entry.partition("=") for entry in result.stdout.split("\0") if entry)
        return result.stderr if result.returncode else {name: value for name, _, value in pairs}

    outcome = load(modules) if modules else dict(entrance.environment)
    if isinstance(outcome, dict):
        return Survey([], outcome)
    if "module: command not found" in outcome:
        cause = f"There is no `module` command here to load {', '.join(modules)}."
        problem = Problem(loaded.place("modules"), cause, "Use a login node of the cluster, or remove `modules`.")
        return Survey([problem], entrance.environment)
    # Each is tried after those before it, since one module may make the next available.
    problems, known, variables = list[Problem](), list[str](), entrance.environment
    for index, name in enumerate(modules):
        if isinstance(outcome := load([*known, name]), dict):
            known, variables = [*known, name], outcome
            continue
        remedy = f"`module avail {name.partition('/')[0]}` lists the versions, and `module load {name}` says why."
        problems.append(Problem(loaded.place(f"modules[{index}]"), f"The module {name} cannot be loaded.", remedy))
    return Survey(problems, variables)


def _unset_variables(loaded: LoadedSite, site: Site, variables: Mapping[str, str]) -> Iterator[Problem]:
    for name, key in site.needed_variables().items():
        if not variables.get(name) and name != "PWD" and not name.startswith("SLURM"):
            remedy = f"Export {name} in this shell, or write its value out."
            yield Problem(loaded.place(key), f"The environment has no value for ${name}.", remedy)


def withheld_variables(loaded: LoadedSite, variables: Mapping[str, str]) -> Iterator[Problem]:
    """All else is checked with this shell's variables, so the job has to inherit them."""
    by_shell = variables.get("SBATCH_EXPORT")  # Some sites set it for everyone, and it wins over the script.
    if "ALL" not in (exported := by_shell or loaded.site.sbatch.get("export", "ALL")).upper().split(","):
        cause = f"With `{exported}` the job would lack this shell's variables, such as PATH, its folders and its keys."
        place = "$SBATCH_EXPORT" if by_shell else loaded.place("sbatch.export")
        yield Problem(place, cause, "Remove it, or begin it with `ALL,`.")


def _failing_container(loaded: LoadedSite, entrance: Entrance) -> Iterator[Problem]:
    result = entrance.changed(**NO_PYTHON).run(["true"])
    if result.returncode:
        remedy = "Check the image and the options. If the runtime comes from a module, add that to `modules`."
        yield Problem(loaded.place("container"), f"The container does not start:{last_words(result)}", remedy)
