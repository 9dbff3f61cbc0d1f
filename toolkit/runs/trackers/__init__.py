"""Copies of a run's log in TensorBoard and Weights & Biases."""

from functools import partial

from toolkit.extras import require_extra
from toolkit.recipe.schema import Recipe
from toolkit.runs.folder import RunFolder
from toolkit.runs.trackers.courier import Courier
from toolkit.runs.trackers.tensorboard_files import TensorBoard
from toolkit.runs.trackers.wandb_run import WandB, check_wandb

__all__ = ["check_trackers", "start_couriers"]


def check_trackers(recipe: Recipe) -> None:
    """Refuse a tracker that is sure to fail. Nothing is asked of the network."""
    for name in recipe.training.trackers:
        require_extra(name, "training.report_to")
    if "wandb" in recipe.training.trackers:
        check_wandb(recipe.training)


def start_couriers(recipe: Recipe, folder: RunFolder, run_id: str, step: int) -> list[Courier]:
    """For a launch that goes on from `step`."""
    kinds = {
        "tensorboard": partial(Courier, "TensorBoard", TensorBoard(folder)),
        "wandb": partial(Courier, "Weights & Biases", WandB(recipe, folder, run_id)),
    }
    return [kinds[name](folder, step) for name in recipe.training.trackers]
