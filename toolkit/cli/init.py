"""`toolkit init`."""

from pathlib import Path
from typing import Annotated

import typer

from toolkit.console import say, warn


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Default: the current folder.")] = Path(),
) -> None:
    """Copy the bundled recipes, Accelerate configs and site profiles into a folder, to edit."""
    from toolkit.bundled.copying import copy_bundled

    written, differing = copy_bundled(folder)
    if written:
        folders = ", ".join(f"{parent}/" for parent in sorted({path.parent for path in written}))
        say(f"Wrote {len(written)} of the bundled files into {folders}.")
    else:
        say("All the bundled files are there already.")
    for path in differing:
        warn(f"{path} differs from the bundled file and was kept. Remove it to get that one.")
