"""A recipe on a target: how each weight is divided, and in which type it is held."""

import math
from dataclasses import dataclass
from functools import cached_property

from toolkit.planning.inventory import Inventory, Weight
from toolkit.planning.target import Target
from toolkit.recipe.schema import Recipe
from toolkit.training.compilation import wants_compilation
from toolkit.training.placement import Placement

# With the scale that each 64 values, or each row, share.
_QUANTIZED_WIDTH = {"nf4": 0.5 + 1 / 64, "fp4": 0.5 + 1 / 64, "int8": 1.0}


@dataclass(frozen=True)
class Setting:
    """Widths are bytes for one value. They follow `models.build` and `training.strategies`."""

    recipe: Recipe
    inventory: Inventory
    target: Target
    bf16: bool
    steps: int

    @cached_property
    def placement(self) -> Placement:
        return self.target.placement(self.recipe.parallel)

    @property
    def tensor(self) -> int:
        return self.recipe.parallel.tensor

    @property
    def data_size(self) -> int:
        return max(self.target.devices // self.tensor, 1)

    @property
    def shards(self) -> int:
        """Among how many devices the optimizer's state is divided, tensor parallelism aside."""
        return max(self.data_size // max(self.placement.replicas, 1), 1)

    @cached_property
    def family(self) -> str:
        """`single`, `ddp`, `fsdp` for all that runs on a mesh, `zero2` or `zero3`."""
        strategy = self.placement.strategy
        return "fsdp" if strategy == "hsdp" or self.tensor > 1 else strategy

    @property
    def rows(self) -> int:
        """A device's share of a step."""
        return math.ceil(self.recipe.training.global_batch_size / self.data_size)

    def passes(self, micro_batch: int) -> int:
        return math.ceil(self.rows / micro_batch)

    @property
    def is_compiled(self) -> bool:
        device = {"cpu": "cpu", "gpu": "cuda"}.get(self.target.kind, "xla")
        return wants_compilation(self.recipe, self.inventory.blueprint.config, device, self.steps)

    @property
    def compute_width(self) -> int:
        return 2 if self.bf16 else 4

    def is_quantized(self, weight: Weight) -> bool:
        return bool(self.recipe.model.quantization) and weight.is_linear and not weight.is_trained

    def held_width(self, weight: Weight) -> float:
        """Between steps."""
        if self.is_quantized(weight):
            return _QUANTIZED_WIDTH[self.recipe.model.quantization or ""]
        if self.family.startswith("zero"):
            return self.compute_width
        return max(self.inventory.stored_width, self.compute_width) if not weight.is_trained else 4

    def working_width(self, weight: Weight) -> float:
        """While its layer runs, before autocast."""
        is_cast = self.family == "fsdp" and not self.recipe.model.quantization and not self.target.is_xla
        return self.compute_width if is_cast else self.held_width(weight)

    def sliced(self, weight: Weight) -> float:
        """Its values on one device under tensor parallelism alone, which leaves the root whole except on a TPU."""
        is_split = len(weight.shape) > 1 and (weight.block is not None or self.target.is_xla)
        return weight.values / self.tensor if is_split else weight.values

    def describe(self) -> str:
        parallel = self.recipe.parallel
        return self.placement.strategy + f", tensor {self.tensor}" * (self.tensor > 1) + ", offload" * parallel.offload
