"""`toolkit submit`."""

from typing import Annotated

import typer

from toolkit.cli.common import OverridesArgument, RecipeArgument
from toolkit.errors import InputError

SiteOption = Annotated[
    str, typer.Option("--site", metavar="SITE", help="A site profile: a path, or a name in slurm/ or a bundled one.")
]
GpusPerNodeOption = Annotated[int | None, typer.Option(metavar="N", help="In place of the profile's.")]
TimeOption = Annotated[
    str | None, typer.Option("--time", metavar="TIME", help="The limit of one job, such as 30, 03:30:00 or 2-0.")
]


def submit(
    recipe: RecipeArgument,
    site: SiteOption,
    overrides: OverridesArgument = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="In place of the profile's.")] = None,
    gpus_per_node: GpusPerNodeOption = None,
    time: TimeOption = None,
    prepare_jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Tokenise in an array of N jobs, which the run waits for.")
    ] = None,
    prepare_partition: Annotated[
        str | None, typer.Option(metavar="NAME", help="The partition of those jobs, which ask for no GPU.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Move an earlier run aside and begin anew.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Submit although the run is not expected to fit.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job's script, and do nothing else.")] = False,
) -> None:
    """Check and prepare a run, queue it on a SLURM cluster, and print the job's id."""
    from toolkit.workflows.handing_in import JobArray
    from toolkit.workflows.submit import Request, draft_script
    from toolkit.workflows.submit import submit as submit_run

    if prepare_partition and not prepare_jobs:
        raise InputError("--prepare-partition", "this needs --prepare-jobs.", "Add it, or remove this.")
    flags = {"nodes": nodes, "gpus_per_node": gpus_per_node, "time": time}
    array = JobArray(prepare_jobs, prepare_partition) if prepare_jobs else None
    request = Request(recipe, overrides or [], site, flags, force=force, restart=restart, array=array)
    print(draft_script(request).rstrip("\n") if dry_run else submit_run(request))


def site_task() -> None:
    """Not for people: `submit` starts this in a site's environment, and gives it its work on standard input."""
    from toolkit.workflows.site_task import serve

    serve()
