"""An interactive allocation in a site's environment."""

from toolkit.console import warn
from toolkit.errors import InputError
from toolkit.launch.slurm import scheduler
from toolkit.launch.slurm.entrance import NO_PYTHON, find_entrance, one_task, srun_options
from toolkit.launch.slurm.environment import site_command
from toolkit.launch.slurm.preflight import refused_options
from toolkit.launch.slurm.prerequisites import check_prerequisites
from toolkit.launch.slurm.survey import missing_environment
from toolkit.planning.findings import Findings
from toolkit.recipe.site import read_site
from toolkit.workflows.site_check import Flags, sbatch_environment


def shell_command(name: str, flags: Flags, *, is_terminal: bool) -> tuple[list[str], dict[str, str]]:
    """The argv that opens a shell on one node, and its variables."""
    loaded = read_site(name, flags)
    if not scheduler.is_available():
        raise InputError("srun", "SLURM's commands are not here.", "Run this on a login node, outside any container.")
    site, entrance = one_task(loaded.site, gpus=loaded.site.gpus_per_node), find_entrance(loaded.site)
    environment = sbatch_environment(loaded, flags)
    options = srun_options(site, environment)
    found = check_prerequisites(loaded, entrance)
    Findings(problems=[*found.problems, *refused_options(loaded, options, environment)]).raise_errors()
    # A shell is where a missing environment gets made.
    for problem in missing_environment(loaded, entrance, found.variables) if entrance.srun is None else ():
        warn(f"{problem.place}: {problem.cause} The shell opens without it.")
        site = site.model_copy(update=NO_PYTHON)
    srun = [*scheduler.as_arguments({"job-name": "shell", **options, "export": "ALL"}), *["--pty"] * is_terminal]
    return site_command(site, ["bash"], srun=srun, offline=site.offline, gpus=site.gpus_per_node > 0), environment
