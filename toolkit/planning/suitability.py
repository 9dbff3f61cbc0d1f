"""What the target's devices cannot do, told from their type and without having one at hand."""

from collections.abc import Iterator

from toolkit.errors import Problem, ToolkitError
from toolkit.planning.target import Target
from toolkit.recipe.schema import Recipe
from toolkit.training.combinations import check_combination


def uses_bf16(recipe: Recipe, target: Target) -> bool:
    """A GPU of no known type is taken to be a recent one."""
    if recipe.training.bf16 is not None:
        return recipe.training.bf16
    if target.is_xla:
        return target.kind == "tpu"
    return target.device is None or target.device.bf16_flops is not None


def unsuited(recipe: Recipe, target: Target) -> Iterator[Problem]:
    try:
        check_combination(recipe, target.placement(recipe.parallel))
    except ToolkitError as error:
        yield from error.problems
    training, device = recipe.training, target.device
    if device is None or target.is_xla:
        return
    if training.bf16 and device.kind == "gpu" and device.bf16_flops is None:
        yield Problem("training.bf16", f"{device.name} has no bf16.", "Remove it to train in fp32.")
    if training.fp8 and not device.has_fp8:
        yield Problem("training.fp8", f"{device.name} has no FP8, which came with Ada and Hopper.", "Remove it.")
    lacks_gpu = device.kind == "cpu" and not training.use_cpu
    if training.tf32 and (lacks_gpu or (device.kind == "gpu" and device.bf16_flops is None)):
        yield Problem("training.tf32", f"{device.name} has no TF32.", "Remove it.")
    if training.optim.startswith("paged") and lacks_gpu:
        yield Problem("training.optim", "paging moves state off a GPU, and there is none.", "Use adamw_8bit.")
