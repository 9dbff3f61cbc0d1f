"""One process, or DDP: every process holds the whole model, and Accelerate wraps it."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer

from toolkit.training.strategies.strategy import Arrangement, Strategy


class Replicated(Strategy):
    def shard(self, part: nn.Module, *, is_root: bool) -> None:
        """Nothing is divided."""

    def arguments(self, micro_batch: int, passes: int) -> dict[str, Any]:
        config = self.blueprint.config
        # Text never reaches the other towers of a multimodal model. The search also keeps DDP from
        # regrouping gradients after its first step, which would make a resumed run round differently.
        searches = config.get_text_config() is not config or self.blueprint.recipe.training.full_determinism
        return {"ddp_find_unused_parameters": searches, "ddp_broadcast_buffers": False}

    def observe(self, trainer: Trainer) -> Arrangement:
        return Arrangement("ddp" if isinstance(trainer.model_wrapped, DistributedDataParallel) else "single")
