"""`toolkit accelerate-config`."""

from pathlib import Path
from typing import Annotated

import typer

from toolkit.errors import InputError
from toolkit.recipe.parallel import ParallelConfig, Strategy


def accelerate_config(
    strategy: Annotated[Strategy, typer.Option(help="How the work is divided among the processes.")] = "ddp",
    processes: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Processes on each node. Default: one for each GPU, or one.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", min=1, help="The number of nodes. Default: one.")] = None,
    site: Annotated[
        str | None, typer.Option("--site", metavar="SITE", help="Take both numbers from a site profile.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write here, not to standard output.")] = None,
) -> None:
    """Write a config for `accelerate launch`."""
    from toolkit.launch.configs import annotated_config
    from toolkit.launch.layout import Layout
    from toolkit.recipe.site import load_site
    from toolkit.workflows.launch import count_gpus

    if site is not None:
        profile = load_site(site)
        processes, nodes = processes or max(profile.gpus_per_node, 1), nodes or profile.nodes
    text = annotated_config(ParallelConfig(strategy=strategy), Layout(processes or max(count_gpus(), 1), nodes or 1))
    if output is None:
        typer.echo(text, nl=False)
        return
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(text)
    except OSError as error:
        raise InputError("--output", f"{output} cannot be written: {error.strerror}.", "Check the path.") from error
