"""`toolkit train`."""

import time
from contextlib import ExitStack
from typing import Annotated

import typer

from toolkit.cli.common import OverridesArgument, RecipeArgument
from toolkit.errors import InputError


def train(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    processes: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Processes on each node. Default: one for each GPU, or one.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", min=1, help="Nodes, each given this command.")] = None,
    node_rank: Annotated[int | None, typer.Option(metavar="I", min=0, help="This node's number, from 0.")] = None,
    main_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Node 0's address, and a free port on it.")
    ] = None,
    stop_at_step: Annotated[int | None, typer.Option(metavar="N", min=1, help="Save and pause at this step.")] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="TIME", help="Save and pause within this time, such as 30min.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Move an earlier run aside and begin anew.")] = False,
) -> None:
    """Train a recipe, or continue its run, and write the model."""
    started = time.monotonic()
    from toolkit.launch.last_words import failing_once
    from toolkit.launch.layout import Request
    from toolkit.launch.outside import find_outside_launcher
    from toolkit.launch.slurm.attempt import attempt
    from toolkit.launch.slurm.login import refuse_login_node
    from toolkit.launch.slurm.task import find_task
    from toolkit.recipe.load import read_recipe
    from toolkit.training.limits import Limits
    from toolkit.workflows.launch import launch_training, train_as_worker

    refuse_login_node(recipe)
    request = Request(processes, nodes, node_rank, main_address)
    if task := find_task():
        request = task.complete(request)
    with ExitStack() as stack:
        if outside := find_outside_launcher(request):
            stack.enter_context(failing_once(outside.ranks.rank))
            outside.join(request)
            started = outside.started() or started
        limits = Limits(stop_at_step, _deadline(time_limit, started), task.warning if task else None)
        loaded = read_recipe(recipe, overrides or [])
        if task:
            with loaded.locating():
                stack.enter_context(attempt(task, loaded.recipe.output_dir, restart=restart))
            restart = False  # The attempt has seen to it.
        if outside:
            train_as_worker(loaded, outside, limits, restart=restart)
        else:
            launch_training(loaded, request, limits, restart=restart)


def _deadline(time_limit: str | None, started: float) -> float | None:
    from toolkit.recipe.duration import seconds_in

    if time_limit is None:
        return None
    try:
        seconds = seconds_in(time_limit)
    except ValueError as error:
        raise InputError("--time-limit", f"{error}.", "Give a number and its unit.") from error
    return started + seconds
