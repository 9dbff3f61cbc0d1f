"""Along which axes of the mesh each weight is divided. It decides memory and traffic, never the result."""

from fnmatch import fnmatchcase

from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from toolkit.errors import InputError
from toolkit.recipe.parallel import check_divisible
from toolkit.training.xla.grid import SHARD, TENSOR, Grid, Spec

_GPT2_PLAN = {"attn.c_attn": "colwise", "attn.c_proj": "rowwise", "mlp.c_fc": "colwise", "mlp.c_proj": "rowwise"}


def _plan(config: PreTrainedConfig) -> dict[str, str]:
    """The layers of a block that are split by their outputs (`colwise`) or by their inputs (`rowwise`)."""
    if config.model_type == "gpt2":
        return _GPT2_PLAN
    plan = config.get_text_config().base_model_tp_plan or {}
    sides = {name.removeprefix("layers.*."): style.partition("_")[0] for name, style in plan.items()}
    return {name: side for name, side in sides.items() if side in ("colwise", "rowwise")}


def check_splittable(config: PreTrainedConfig, ways: int) -> None:
    if not _plan(config):
        cause = f"{config.model_type} has no plan for tensor parallelism."
        raise InputError("parallel.tensor", cause, "Remove it, and shard the model with parallel.strategy: fsdp.")
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size", "n_inner"):
        if count := getattr(config.get_text_config(), key, None):
            check_divisible(config.attribute_map.get(key, key), count, ways)


def block_spec(grid: Grid, config: PreTrainedConfig, name: str, layer: nn.Module, shape: tuple[int, ...]) -> Spec:
    """For the parameter `name` of a block, which belongs to `layer`."""
    side = next((side for pattern, side in _plan(config).items() if fnmatchcase(name, f"{pattern}.*")), None)
    # Of an adapter, only the matrix on the split side is split.
    if side is None or {"colwise": ".lora_A.", "rowwise": ".lora_B."}[side] in name:
        return _spec(grid, shape, [])
    if len(shape) == 1:
        return _spec(grid, shape, [0] if side == "colwise" else [])
    outputs, inputs = (1, 0) if isinstance(layer, Conv1D) else (len(shape) - 2, len(shape) - 1)
    return _spec(grid, shape, [outputs if side == "colwise" else inputs])


def table_spec(grid: Grid, shape: tuple[int, ...]) -> Spec:
    """For what is outside the blocks. Embeddings and the head are split by token, or failing that by width."""
    return _spec(grid, shape, [0, 1] if len(shape) == 2 else [])


def _spec(grid: Grid, shape: tuple[int, ...], tensor_dimensions: list[int]) -> Spec:
    """Each axis takes the first dimension that it divides evenly. Vectors are too small to be worth gathering."""
    spec: list[tuple[str, ...]] = [() for _ in shape]

    def divide(axis: str, dimensions: list[int]) -> None:
        even = [each for each in dimensions if shape[each] % grid.ways((*spec[each], axis)) == 0]
        if even and grid.sizes[axis] > 1:
            spec[even[0]] += (axis,)

    divide(TENSOR, tensor_dimensions)
    if len(shape) > 1:
        divide(SHARD, sorted(range(len(shape)), key=lambda each: len(spec[each])))
    return tuple(spec)
