"""The script of a job array that tokenises a corpus, a share of its files to each task."""

import shlex

from toolkit.launch.slurm.entrance import one_task
from toolkit.launch.slurm.environment import run_in, set_up
from toolkit.launch.slurm.script import allocation
from toolkit.launch.slurm.words import directive
from toolkit.recipe.site import Site


def array_options(site: Site, tasks: int) -> dict[str, str | None]:
    return allocation(one_task(site, gpus=0)) | {"array": f"0-{tasks - 1}"}


def array_script(site: Site, tasks: int, recipe: str, *, job_name: str, log: str) -> str:
    options = array_options(site, tasks) | {"job-name": job_name, "output": log}
    command = f'toolkit prepare {shlex.quote(recipe)} --shard "$SLURM_ARRAY_TASK_ID/{tasks}"'
    # Pyxis starts under srun, and since SLURM 22.05 a step does not inherit --cpus-per-task.
    srun = ["--export=ALL", '${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}']
    lines = [
        "#!/bin/bash",
        *(directive(name, value) for name, value in options.items()),
        "# shellcheck disable=SC1090,SC1091,SC2016",
        set_up(site, offline=site.offline),
        run_in(site, command, srun=srun, offline=site.offline, gpus=False),
    ]
    return "\n".join(filter(None, lines)) + "\n"
