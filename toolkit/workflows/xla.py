"""Taking this host's place in a launch under XLA, where the runtime and not a launcher knows the hosts."""

import os
from dataclasses import replace

from toolkit.console import say
from toolkit.errors import InputError
from toolkit.extras import require_extra
from toolkit.launch.accelerate_settings import forget_accelerate, reconcile
from toolkit.launch.layout import Request
from toolkit.launch.ranks import forget_ranks
from toolkit.recipe.load import LoadedRecipe
from toolkit.training.combinations import check_combination
from toolkit.training.placement import Placement


def place_on_xla(loaded: LoadedRecipe, request: Request, backend: str) -> tuple[LoadedRecipe, Placement]:
    with loaded.locating():
        _check_request(request)
        require_extra("tpu", "$PJRT_DEVICE" if os.environ.get("PJRT_DEVICE") else "this machine's TPU")
        from toolkit.training.xla.hosts import start_runtime

        pod = start_runtime(backend)
        if request.nodes not in (None, pod.hosts):
            cause = f"{request.nodes} hosts were asked for, and XLA finds {pod.hosts}."
            raise InputError("--nodes", cause, "Start the command on every host of one TPU slice, without it.")
        if pod.rank:
            say(f"This is host {pod.rank} of {pod.hosts}. Host 0 shows the progress.")
        recipe, parallel = reconcile(loaded.recipe, os.environ, len(pod.owners))
        forget_accelerate(os.environ)
        forget_ranks(os.environ)
        placement = Placement(parallel, pod.rank, pod.hosts, nodes=pod.hosts, chips=len(pod.owners))
        check_combination(recipe, placement)
    return replace(loaded, recipe=recipe), placement


def _check_request(request: Request) -> None:
    if (request.processes or 1) > 1:
        raise InputError(
            "--processes",
            f"under XLA one process drives all of a host's chips, and {request.processes} were asked for.",
            "Start one on each host. To rehearse with more devices, set CPU_NUM_DEVICES.",
        )
    for flag, value in (("--node-rank", request.node_rank), ("--main-address", request.main_address)):
        if value is not None:
            raise InputError(flag, "the hosts of a TPU slice find each other.", "Remove it.")
