"""`toolkit train`."""

import time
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
    from toolkit.recipe.load import read_recipe
    from toolkit.training.limits import Limits
    from toolkit.workflows.launch import launch_training, train_as_worker

    request = Request(processes, nodes, node_rank, main_address)
    outside = find_outside_launcher(request)
    if outside is None:
        limits = Limits(stop_at_step, _deadline(time_limit, started))
        launch_training(read_recipe(recipe, overrides or []), request, limits, restart=restart)
        return
    with failing_once(outside.ranks.rank):
        outside.join(request)
        limits = Limits(stop_at_step, _deadline(time_limit, outside.started() or started))
        train_as_worker(read_recipe(recipe, overrides or []), outside, limits, restart=restart)


def _deadline(time_limit: str | None, started: float) -> float | None:
    from toolkit.recipe.duration import seconds_in

    if time_limit is None:
        return None
    try:
        seconds = seconds_in(time_limit)
    except ValueError as error:
        raise InputError("--time-limit", f"{error}.", "Give a number and its unit.") from error
    return started + seconds
