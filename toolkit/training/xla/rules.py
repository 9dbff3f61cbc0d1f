"""What cannot work under XLA. None of this needs torch-xla, so a recipe can be checked far from any TPU."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from toolkit.errors import InputError, Problem
from toolkit.recipe.schema import Recipe
from toolkit.storage import is_url
from toolkit.training.placement import Placement

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ATTENTION_KINDS = ("full_attention", "sliding_attention")


def check_xla(recipe: Recipe, placement: Placement) -> None:
    """Raises one error with every problem. `placement` has the number of `chips`, and a process for each host."""
    if problems := [*_refused_settings(recipe, placement), *_misfits(placement)]:
        raise InputError.of(problems)


def _refused_settings(recipe: Recipe, placement: Placement) -> Iterator[Problem]:
    training, parallel = recipe.training, placement.parallel
    if recipe.model.quantization:
        yield Problem("model.quantization", "bitsandbytes does not run on a TPU.", "Remove it, and shard with fsdp.")
    if parallel.strategy.startswith("zero"):
        yield Problem("parallel.strategy", "DeepSpeed does not run on a TPU.", "Use fsdp, which shards as zero3 does.")
    if parallel.offload:
        yield Problem("parallel.offload", "XLA keeps the whole state on the chips.", "Remove it, or use more chips.")
    if training.optim not in ("adamw_torch", "adamw_torch_fused"):
        yield Problem("training.optim", f"{training.optim} is not available on a TPU.", "Remove it to use AdamW.")
    for key, lacked in {"fp8": "torchao's FP8", "tf32": "TF32", "torch_empty_cache_steps": "cache to empty"}.items():
        if getattr(training, key):
            yield Problem(f"training.{key}", f"XLA has no {lacked}.", "Remove it.")
    if placement.size > 1 and not is_url(recipe.output_dir):
        yield Problem(
            "output_dir",
            f"each of the {placement.size} hosts writes its part of a checkpoint, and {recipe.output_dir} is local.",
            "Use gs://BUCKET/PATH, also where that bucket is mounted.",
        )


def _misfits(placement: Placement) -> Iterator[Problem]:
    chips, tensor = placement.chips, placement.parallel.tensor
    on_host = chips // placement.size
    # A group that held only some of a host's chips, and some of another's, would leave neither with rows of its own.
    fitting = [n for n in range(1, chips + 1) if chips % n == 0 and (on_host % n == 0 or n % on_host == 0)]
    if tensor not in fitting:
        hosts = f", {on_host} on each host" if placement.size > 1 else ""
        yield Problem(
            "parallel.tensor",
            f"each layer is to be split among {tensor} chips, and there are {chips}{hosts}.",
            f"Choose one of {', '.join(map(str, fitting))}.",
        )
        return
    groups, replicas = chips // tensor, placement.replicas
    if placement.strategy == "hsdp" and (groups % replicas or groups == replicas):
        yield Problem(
            "parallel.replicas",
            f"hsdp cannot make {replicas} sharded copies of the model from a data axis of {groups}.",
            "Give each copy the same number of chips along it, at least two; or use fsdp or ddp.",
        )


def check_xla_model(recipe: Recipe) -> "PreTrainedConfig":
    """`check_model`, by XLA's rules for splitting a layer."""
    from toolkit.models.blueprint import check_model
    from toolkit.training.xla.layout import check_splittable

    config = check_model(recipe.model_copy(update={"parallel": recipe.parallel.model_copy(update={"tensor": 1})}))
    if strange := sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - set(ATTENTION_KINDS)):
        cause = f"{config.model_type} has {strange[0]} layers, for which there is no mask under XLA."
        raise InputError("model", cause, "Train this architecture on GPUs.")
    if recipe.parallel.tensor > 1:
        check_splittable(config, recipe.parallel.tensor)
    return config
