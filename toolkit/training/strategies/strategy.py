"""What the trainer needs from a strategy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, Trainer, TrainingArguments

from toolkit.models.blueprint import Blueprint
from toolkit.models.build import build_model
from toolkit.training.checkpoint.state import TorchState, TrainingState
from toolkit.training.placement import Placement
from toolkit.training.trainer import RecipeTrainer
from toolkit.training.world import World


@dataclass(frozen=True)
class Arrangement:
    """How a model is laid out, as read from the model itself."""

    strategy: str
    tensor: int = 1
    offload: bool = False


@dataclass
class Strategy(ABC):
    placement: Placement
    world: World
    blueprint: Blueprint
    bf16: bool

    @property
    def timeout(self) -> timedelta:
        """For the process groups that a strategy adds, which do not inherit it."""
        return timedelta(seconds=self.blueprint.recipe.training.ddp_timeout)

    @abstractmethod
    def shard(self, part: nn.Module, *, is_root: bool) -> None:
        """Divide a block that has just been built, or finally the rest of the model."""

    @abstractmethod
    def arguments(self, micro_batch: int, passes: int) -> dict[str, Any]:
        """Its share of the `TrainingArguments`."""

    @abstractmethod
    def observe(self, trainer: Trainer) -> Arrangement:
        """What is really in effect once training has begun."""

    def build(self) -> PreTrainedModel:
        return build_model(self.blueprint, self.world.device, bf16=self.bf16, shard=self.shard)

    def trainer(self, model: nn.Module, args: TrainingArguments, **parts: Any) -> RecipeTrainer:
        return RecipeTrainer(model, args, **parts)

    def state(self, trainer: Trainer) -> TrainingState:
        return TorchState(trainer)

    def close(self) -> None:  # noqa: B027
        """Undo whatever was set for the whole process."""

    def sizes(self, parameter: nn.Parameter) -> tuple[int, int]:
        """A parameter's number of values in all, and in this process."""
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        return parameter.numel(), local.numel()
