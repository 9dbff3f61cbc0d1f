"""`toolkit prepare`."""

import re
from typing import Annotated

import typer

from toolkit.cli.common import OverridesArgument, RecipeArgument
from toolkit.errors import InputError

ShardOption = Annotated[
    str | None,
    typer.Option(metavar="I/N", help="Tokenise one of N shares of the files. I runs from 0 to N-1, or from 1 to N."),
]
SiteOption = Annotated[str | None, typer.Option("--site", metavar="SITE", help="Prepare in this site's environment.")]


def prepare(
    recipe: RecipeArgument, overrides: OverridesArgument = None, shard: ShardOption = None, site: SiteOption = None
) -> None:
    """Download and tokenise all that a run needs, so that it runs offline."""
    from toolkit.recipe.load import read_recipe

    share = None if shard is None else parse_shard(shard)
    if site is not None:
        from toolkit.workflows.site_check import prepare_on_site

        prepare_on_site(recipe, overrides or [], site, share)
        return
    loaded = read_recipe(recipe, overrides or [])

    from toolkit.workflows.prepare import prepare as prepare_run

    with loaded.locating():
        prepare_run(loaded.recipe, share)


def parse_shard(text: str) -> tuple[int, int]:
    """`(I, N)` with I from 0. N/N is 0/N, so that job arrays may count from either."""
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text)
    if match is None or not int(match[1]) <= int(match[2]) > 0:
        raise InputError("--shard", f"{text} is not share I of N.", "Write it like 2/8, with I at most N.")
    return int(match[1]) % int(match[2]), int(match[2])
