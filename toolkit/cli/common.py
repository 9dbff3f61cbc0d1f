"""Arguments that several commands share."""

from typing import Annotated

import typer

RecipeArgument = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file or the name of a bundled recipe.")]
OverridesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as training.max_steps=100.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's output_dir, a folder or URL.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
