"""`toolkit check`."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from toolkit.cli.common import JsonOption, OverridesArgument, RecipeArgument
from toolkit.errors import InputError

if TYPE_CHECKING:
    from toolkit.planning.findings import Findings


def check(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    site: Annotated[str | None, typer.Option(help="Check for this site profile, in its environment.")] = None,
    gpu_type: Annotated[
        str | None, typer.Option(metavar="NAME", help="Plan for this GPU or TPU, such as a100-64gb or v5e.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="The number of devices, in all.")] = None,
    nodes: Annotated[int | None, typer.Option(metavar="N", help="The number of nodes.")] = None,
    gpus_per_node: Annotated[int | None, typer.Option(metavar="N", help="In place of the site's.")] = None,
    time: Annotated[str | None, typer.Option(help="In place of the site's time limit.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Find what is wrong with a run, and print its plan, without loading weights. By default for this machine."""
    from toolkit.planning.display import show
    from toolkit.planning.findings import Findings

    findings = Findings()
    # Libraries, and the functions that a recipe names as sources, may print.
    with findings.collecting(), redirect_stdout(sys.stderr):
        if site is None:
            _refuse({"--gpus-per-node": gpus_per_node, "--time": time}, "needs --site.", "Add it, or remove this.")
            findings = _check_here(recipe, overrides or [], gpu_type, gpus, nodes)
        else:
            from toolkit.workflows.site_check import check_on_site

            remedy = "Remove it. The profile names its `gpu`; --nodes and --gpus-per-node change their number."
            _refuse({"--gpu-type": gpu_type, "--gpus": gpus}, "does not go with --site.", remedy)
            findings = check_on_site(recipe, overrides or [], site, nodes=nodes, gpus_per_node=gpus_per_node, time=time)
    show(findings, as_json=as_json)
    findings.raise_errors()


def _check_here(
    recipe: str, overrides: list[str], gpu_type: str | None, gpus: int | None, nodes: int | None
) -> "Findings":
    from toolkit.planning.findings import Findings
    from toolkit.planning.target import check_counts, target_of
    from toolkit.recipe.devices import device_type
    from toolkit.recipe.load import read_recipe

    findings = Findings()
    with findings.collecting():
        loaded = read_recipe(recipe, overrides)
    with findings.collecting():
        check_counts(gpus, nodes)
    with findings.collecting():
        device = None if gpu_type is None else device_type(gpu_type)
    if findings.problems:
        return findings

    from toolkit.planning.machine import this_machine
    from toolkit.workflows.check import check as check_recipe

    target = target_of(device, gpus, nodes) if device else this_machine(loaded.recipe.training, gpus, nodes or 1)
    findings = check_recipe(loaded.recipe, target)
    findings.locate_in(loaded)
    return findings


def _refuse(flags: dict[str, object], cause: str, remedy: str) -> None:
    for flag, value in flags.items():
        if value is not None:
            raise InputError(flag, f"this {cause}", remedy)
