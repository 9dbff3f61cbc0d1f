"""`toolkit export`."""

from typing import Annotated, Literal

import typer

from toolkit.cli.common import RunArgument

StepOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="A step that is kept, instead of the result.")]
BestOption = Annotated[bool, typer.Option("--best", help="The step with the lowest validation loss.")]
MergeOption = Annotated[bool, typer.Option("--merge", help="Fold the LoRA adapter into its base model.")]
DtypeOption = Annotated[Literal["float32", "bfloat16"], typer.Option(help="The type of a whole model's weights.")]
BaseModelOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="The base model's Hub id or folder, if not the one in the recipe.")
]


def export(
    run: RunArgument,
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder, or a URL.")],
    step: StepOption = None,
    best: BestOption = False,
    merge: MergeOption = False,
    dtype: DtypeOption = "float32",
    base_model: BaseModelOption = None,
) -> None:
    """Write a run's model as a folder that plain transformers loads."""
    from toolkit.release.choice import Choice
    from toolkit.release.destination import Destination
    from toolkit.runs.folder import RunFolder
    from toolkit.workflows.export import export_run

    export_run(RunFolder(run, "RUN"), Destination(directory, "DIR"), Choice(step, best, merge, dtype, base_model))
