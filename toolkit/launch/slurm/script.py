"""The sbatch script of a site."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from jinja2 import StrictUndefined, Template

from toolkit.launch.slurm.environment import run_in, set_up
from toolkit.launch.slurm.words import directive, log_word
from toolkit.recipe.site import Site
from toolkit.recipe.site_rules import LOG_OPTIONS

_TEMPLATE = Path(__file__).with_name("job.sh.jinja")
_LOG = "logs/%x-%j.out"
# A site's WaitTime would end the first task, which exports the model after the others have left.
# Since SLURM 22.05 a step does not inherit --cpus-per-task.
_SRUN = ("--kill-on-bad-exit", "--wait=0", "--export=ALL", '"${cpus[@]}"')


def job_script(
    site: Site, *, arguments: Sequence[str] = (), job_name: str | None = None, comment: Sequence[str] = ()
) -> str:
    """It gives `toolkit train` the script's own arguments, or else `arguments`."""
    options = {"job-name": "toolkit", **allocation(site), **({"job-name": job_name} if job_name else {})}
    options |= {"signal": f"B:USR1@{site.warning_seconds}", "requeue" if site.requeue else "no-requeue": None}
    options |= {"output": "/dev/null", "open-mode": "append"}
    logs = log_patterns(site)
    template = Template(_TEMPLATE.read_text(), trim_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined)
    return template.render(
        comment=[line for text in comment for line in text.splitlines()],
        directives="\n".join(directive(name, value) for name, value in options.items()),
        arguments=shlex.join(arguments),
        output=log_word(logs["output"]),
        error=log_word(logs["error"]) if "error" in logs else None,
        requeue=site.requeue,
        warning=site.warning_seconds,
        set_up=set_up(site, offline=site.offline),
        run=run_in(site, 'toolkit "$@"', srun=_SRUN, offline=site.offline, gpus=site.gpus_per_node > 0),
    )


def allocation(site: Site) -> dict[str, str | None]:
    """The long options that ask for the site's resources, and the profile's others. None: it takes no value."""
    options: dict[str, str | None] = {
        name: None if text.lower() == "true" else text.replace("$$", "$")
        for name, text in site.sbatch.items()
        if name not in LOG_OPTIONS and text.lower() != "false"
    }
    options["nodes"] = str(site.nodes)
    options["ntasks-per-node"] = str(site.gpus_per_node if site.tasks == "per-gpu" else 1)
    resources = [resource for resource in (options.pop("gres", None) or "").split(",") if resource]
    gpu = next((resource for resource in resources if re.fullmatch(r"gpu(:.*)?", resource)), "gpu")
    resources = [resource for resource in resources if resource != gpu]
    resources += [f"{gpu}:{site.gpus_per_node}"] if site.gpus_per_node else []
    return options | {name: value for name, value in (("gres", ",".join(resources)), ("time", site.time)) if value}


def log_patterns(site: Site) -> dict[str, str]:
    """`output`, and `error` where that is a log of its own. Their `%` fields and variables are as written."""
    return {"output": _LOG} | {name: site.sbatch[name] for name in LOG_OPTIONS if name in site.sbatch}
