"""The commands that are useful from Python. Each imports what it needs when it is called."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from toolkit.upstream.startup import calm_libraries

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from toolkit.runs.status import Status

PathOrName = str | os.PathLike[str]


def train(
    recipe: PathOrName,
    *overrides: str,
    callbacks: Sequence["TrainerCallback"] = (),
    stop_at_step: int | None = None,
    restart: bool = False,
) -> "Status":
    """Train a recipe or continue its run, as `toolkit train` does, but in this process and so on one device.

    Under `accelerate launch`, torchrun or srun, each process that calls it is one worker of the run.
    """
    calm_libraries()
    from toolkit.launch.layout import Request
    from toolkit.launch.outside import find_outside_launcher
    from toolkit.launch.slurm.login import refuse_login_node
    from toolkit.recipe.load import read_recipe
    from toolkit.training.limits import Limits
    from toolkit.workflows.launch import launch_training, train_as_worker

    refuse_login_node(os.fspath(recipe))
    loaded, limits = read_recipe(os.fspath(recipe), overrides), Limits(stop_at_step)
    if outside := find_outside_launcher(Request()):
        outside.join(Request())
        train_as_worker(loaded, outside, limits, restart=restart, callbacks=callbacks)
    else:
        launch_training(loaded, Request(processes=1), limits, restart=restart, callbacks=callbacks)
    return status(loaded.recipe.output_dir)


def status(run: PathOrName) -> "Status":
    """The run's state, progress, checkpoints, latest losses and SLURM job."""
    from toolkit.runs.folder import RunFolder
    from toolkit.workflows.jobs import run_status

    return run_status(RunFolder(os.fspath(run), "run"))


def evaluate(*models: PathOrName, data: str | None = None, sequence_length: int | None = None) -> list[dict[str, Any]]:
    """What `toolkit eval --json` prints, for each model."""
    calm_libraries()
    from toolkit.recipe.source_option import read_source
    from toolkit.workflows.evaluate import evaluate_models

    sources = [] if data is None else [read_source(data, "data")]
    return list(evaluate_models([os.fspath(model) for model in models], sources, sequence_length=sequence_length))


def export(
    run: PathOrName, to: PathOrName, *, step: int | None = None, best: bool = False, merge: bool = False
) -> None:
    """Write one of a run's models as a plain folder, as `toolkit export` does."""
    calm_libraries()
    from toolkit.release.choice import Choice
    from toolkit.release.destination import Destination
    from toolkit.runs.folder import RunFolder
    from toolkit.workflows.export import export_run

    export_run(RunFolder(os.fspath(run), "run"), Destination(os.fspath(to), "to"), Choice(step, best, merge))
