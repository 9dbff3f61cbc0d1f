"""`toolkit train`."""

import time
from typing import Annotated

import typer

from toolkit.cli.common import OverridesArgument, RecipeArgument
from toolkit.errors import InputError


def train(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    stop_at_step: Annotated[int | None, typer.Option(metavar="N", min=1, help="Save and pause at this step.")] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="TIME", help="Save and pause within this time, such as 30min.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Move an earlier run aside and begin anew.")] = False,
) -> None:
    """Train a recipe, or continue its run, and write the model."""
    from toolkit.recipe.load import read_recipe
    from toolkit.training.limits import Limits

    limits = Limits(stop_at_step, _deadline(time_limit))
    loaded = read_recipe(recipe, overrides or [])
    with loaded.locating():
        from toolkit.workflows.train import train as train_recipe

        train_recipe(loaded.recipe, limits, restart=restart)


def _deadline(time_limit: str | None) -> float | None:
    from toolkit.recipe.duration import seconds_in

    if time_limit is None:
        return None
    try:
        seconds = seconds_in(time_limit)
    except ValueError as error:
        raise InputError("--time-limit", f"{error}.", "Give a number and its unit.") from error
    return time.monotonic() + seconds
