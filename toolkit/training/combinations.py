"""Combinations of recipe and launch that cannot work, refused before anything heavy is imported."""

from toolkit.errors import InputError
from toolkit.extras import require_extra
from toolkit.recipe.schema import Recipe
from toolkit.training.placement import Placement
from toolkit.training.xla.rules import check_xla

_TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")


def check_combination(recipe: Recipe, placement: Placement) -> None:
    """Judged by the strategy that is asked for, so that a rehearsal in one process finds what the cluster would."""
    if placement.chips:
        check_xla(recipe, placement)
        return
    _check_mesh(placement)
    _check_optimizer(recipe, placement)
    _check_quantization(recipe, placement)
    parallel = placement.parallel
    if recipe.training.fp8:
        require_extra("fp8", "training.fp8")
        if parallel.tensor > 1 or parallel.strategy.startswith("zero"):
            raise InputError("training.fp8", "FP8 works with neither ZeRO nor tensor parallelism.", "Use ddp or fsdp.")
    if parallel.tensor > 1 and recipe.lora and recipe.lora.use_dora:
        raise InputError("lora.use_dora", "DoRA needs whole layers, and parallel.tensor splits them.", "Remove one.")
    if placement.strategy.startswith("zero"):
        require_extra("deepspeed", "parallel.strategy")


def _check_mesh(placement: Placement) -> None:
    parallel, size = placement.parallel, placement.size
    if parallel.tensor > 1 and parallel.strategy.startswith("zero"):
        raise InputError("parallel.tensor", "ZeRO cannot be combined with tensor parallelism.", "Use ddp or fsdp.")
    if size % parallel.tensor:
        raise InputError(
            "parallel.tensor",
            f"each layer is to be split among {parallel.tensor} processes, and the launch has {size}.",
            f"Launch a multiple of {parallel.tensor} processes (--processes), or remove it.",
        )
    groups = size // parallel.tensor
    if placement.strategy == "hsdp" and (groups % placement.replicas or groups == placement.replicas):
        raise InputError(
            "parallel.replicas",
            f"hsdp cannot make {placement.replicas} sharded copies of the model from {groups} data-parallel processes.",
            "Give each copy the same number of processes, at least two; or use fsdp or ddp.",
        )


def _check_optimizer(recipe: Recipe, placement: Placement) -> None:
    name, parallel = recipe.training.optim, placement.parallel
    if "8bit" in name:
        require_extra("quant", "training.optim")
    if name == "muon":
        if parallel.strategy.startswith("zero") or parallel.offload:
            cause = "Muon needs whole matrices on the device, which neither ZeRO nor parallel.offload keeps."
            raise InputError("training.optim", cause, "Use ddp, fsdp or hsdp without offloading, or use AdamW.")
        return
    is_sharded = parallel.strategy != "ddp" or parallel.tensor > 1
    if is_sharded and name not in _TORCH_ADAMW:
        raise InputError(
            "training.optim",
            f"{name} is not available on a sharded model.",
            "Remove it to use AdamW, whose state is then sharded too, or use ddp without parallel.tensor.",
        )


def _check_quantization(recipe: Recipe, placement: Placement) -> None:
    kind, parallel, place = recipe.model.quantization, placement.parallel, "model.quantization"
    if kind is None:
        return
    if recipe.lora is None:
        raise InputError(place, "quantized weights are frozen, so nothing would be trained.", "Add a `lora` section.")
    if recipe.lora.use_dora or recipe.training.fp8:
        raise InputError(place, "it works with neither lora.use_dora nor training.fp8.", "Keep one of them.")
    if parallel.strategy.startswith("zero") or parallel.tensor > 1:
        raise InputError(place, "it works with neither ZeRO nor tensor parallelism.", "Use ddp, or fsdp for 4 bits.")
    if kind == "int8" and parallel.strategy != "ddp":
        raise InputError(place, "int8 weights cannot be sharded.", "Use nf4 or fp4, or parallel.strategy: ddp.")
    require_extra("quant", place)
