"""A site profile: what a job needs on one cluster, whatever it trains."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from toolkit.errors import InputError
from toolkit.recipe.dialect import Dialect, Normalizer
from toolkit.recipe.duration import Duration, seconds_in
from toolkit.recipe.layers import read_files
from toolkit.recipe.merge import merge, without_nulls
from toolkit.recipe.section import Section
from toolkit.recipe.site_rules import check_site
from toolkit.recipe.site_values import JobPath, JobText, SlurmTime, slurm_seconds, variables_in
from toolkit.recipe.tree import Findings, Node, split_key
from toolkit.recipe.validate import validate

BUNDLED_SITES = Path(__file__).parents[1] / "bundled" / "slurm"
LOCAL_SITES = Path("slurm")

_USUAL_WARNING_SECONDS = 300
_Name = Annotated[str, StringConstraints(pattern=r"^[^\s\x00-][^\s\x00]*$")]


class Container(Section):
    """The image that the tasks run in."""

    runtime: Literal["apptainer", "docker", "pyxis"]
    """What starts the container."""
    image: JobPath
    """A file, or a name that the runtime can pull."""
    binds: list[JobPath] = Field(default_factory=list)
    """Folders to show inside, as `PATH` or `PATH:INSIDE[:ro]`. The working directory is always shown."""
    options: list[JobPath] = Field(default_factory=list)
    """Further arguments for `apptainer exec`, `docker run` or, with Pyxis, `srun`."""


class Site(Section):
    """A cluster, and the allocation to ask of it."""

    sbatch: dict[str, JobPath] = Field(default_factory=dict)
    """Long options of sbatch, without their dashes. `true` gives one that takes no value."""
    nodes: int = Field(1, ge=1)
    """The number of nodes."""
    gpus_per_node: int = Field(1, ge=0)
    """The GPUs on each node; 0 for one CPU process there."""
    gpu: str | None = None
    """Their type, such as `a100-64gb`, for the estimate of memory and time."""
    tasks: Literal["per-node", "per-gpu"] = "per-node"
    """Whether srun starts one launcher on each node, or each worker itself."""
    time: SlurmTime | None = None
    """The limit of one job, as SLURM writes it. Default: the partition's."""
    warning: Duration | None = None
    """How long before the limit the run is told to save, such as `10min`. It must cover a step and a save."""
    requeue: bool = True
    """False where the site forbids requeueing: a job then submits its successor."""
    modules: list[_Name] = Field(default_factory=list)
    """Environment modules, loaded in this order after `module purge`."""
    activate: JobPath | None = None
    """A script to source, such as a venv's `bin/activate`."""
    conda: JobPath | None = None
    """A conda environment's name or folder."""
    uv: JobPath | None = None
    """A uv environment's folder."""
    env: dict[str, JobText] = Field(default_factory=dict)
    """Variables to export, in this order."""
    offline: bool = False
    """True where compute nodes have no internet."""
    login_nodes: list[_Name] = Field(default_factory=list)
    """Patterns of host names, such as `login*.example.org`, on which `train` refuses to start outside a job."""
    container: Container | None = None

    @property
    def time_seconds(self) -> int | None:
        """None where the profile sets no limit."""
        return None if self.time is None else slurm_seconds(self.time)

    @property
    def warning_seconds(self) -> int:
        """At most a quarter of the time by default, and also where the stated one would take more than half."""
        time, stated = self.time_seconds, None if self.warning is None else max(round(seconds_in(self.warning)), 1)
        if stated is not None and (time is None or 2 * stated <= time):
            return stated
        usual = stated or _USUAL_WARNING_SECONDS
        return usual if time is None else min(usual, time // 4)

    def needed_variables(self) -> dict[str, str]:
        """The variables that a job must be given, each with the first key that uses it."""
        on_host = {f"sbatch.{name}": text for name, text in self.sbatch.items()}
        if self.container is not None:
            on_host["container.image"] = self.container.image
            for name, texts in (("binds", self.container.binds), ("options", self.container.options)):
                on_host |= {f"container.{name}[{index}]": text for index, text in enumerate(texts)}
        uses = [(name, key) for key, text in on_host.items() for name in variables_in(text)]
        defined = set()
        for variable, text in self.env.items():
            defined.add(variable)  # First, since a search path that extends itself may start out unset.
            uses += [(name, f"env.{variable}") for name in variables_in(text) if name not in defined]
        for key, path in (("activate", self.activate), ("conda", self.conda), ("uv", self.uv)):
            uses += [(name, key) for name in variables_in(path or "") if name not in defined]
        return dict(reversed(uses))


SITE_DIALECT = Dialect(Site)


@dataclass(frozen=True)
class LoadedSite:
    """A profile that remembers where each of its settings was written."""

    site: Site
    path: Path
    tree: Node

    @property
    def name(self) -> str:
        return self.path.stem

    def place(self, key: str) -> str:
        """The file and line of a key such as `container.image`."""
        return self.tree.locate(split_key(key))


def load_site(site: str | Path) -> Site:
    return read_site(site).site


def read_site(site: str | Path, flags: Mapping[str, int | str | None] | None = None) -> LoadedSite:
    """The profile at a path, or of that name in ./slurm or among the bundled ones. All problems come in one error.

    `flags` replace top-level keys, as `{"gpus_per_node": 2}` does for `--gpus-per-node 2`. None leaves a key alone.
    """
    findings, root = Findings(), Node({}, "")
    try:
        files = read_files(_locate(str(site)), BUNDLED_SITES, findings)
    except InputError as error:
        raise InputError.of([*findings.problems, *error.problems]) from None
    given = {key: Node(v, f"--{key.replace('_', '-')}") for key, v in (flags or {}).items() if v is not None}
    for layer, part in enumerate([*files, Node(given, files[-1].place)]):
        part = Normalizer(SITE_DIALECT, layer, findings).normalize(part, SITE_DIALECT.shape)
        root = without_nulls(merge(root, part, findings), ())
    check_site(root, findings)
    checked = validate(root, Site, findings)
    if checked is None or findings.problems:
        raise InputError.of(findings.problems)
    return LoadedSite(checked, Path(files[-1].place), replace(root, place=files[-1].place))


def _locate(name: str) -> str:
    if name.endswith(".sh") and (profile := Path(name).with_suffix(".yaml")).is_file():
        return str(profile)
    local = LOCAL_SITES / f"{name.removesuffix('.yaml')}.yaml"
    return str(local) if "/" not in name and not Path(name).is_file() and local.is_file() else name
