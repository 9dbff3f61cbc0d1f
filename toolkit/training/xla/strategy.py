"""DDP, FSDP, HSDP and tensor parallelism under XLA: each weight is given its place, and the compiler does the rest."""

from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer, TrainingArguments

from toolkit.console import say, warn
from toolkit.errors import InputError
from toolkit.models.build import build_model
from toolkit.training.checkpoint.state import TrainingState
from toolkit.training.strategies.strategy import Arrangement, Strategy
from toolkit.training.xla.batches import StaticSplit
from toolkit.training.xla.chips import Chips
from toolkit.training.xla.grid import SHARD, TENSOR, Grid, Spec
from toolkit.training.xla.hosts import find_pod
from toolkit.training.xla.layout import block_spec, table_spec
from toolkit.training.xla.loss import StaticLoss
from toolkit.training.xla.state import SpmdState
from toolkit.training.xla.trainer import SpmdTrainer
from toolkit.upstream import xla
from toolkit.upstream.trainer import keep_accelerate_from_wrapping

_NOTABLY_UNEVEN = 1.25


class Spmd(Strategy):
    @cached_property
    def _chips(self) -> Chips:
        return Chips(Grid(self.placement, find_pod().owners))

    @cached_property
    def _specs(self) -> dict[torch.Tensor, Spec]:
        return {}

    def build(self) -> PreTrainedModel:
        """On the host, for the same initial weights as elsewhere, which holds one block and the embeddings at most."""
        if self.blueprint.recipe.training.torch_compile:
            say("XLA compiles the whole step, which takes the place of training.torch_compile.")
        model = build_model(self.blueprint, torch.device("cpu"), bf16=self.bf16, shard=self.shard)
        # XLA has no kernel behind sdpa, and sdpa's own fallback refuses the mixed types that autocast gives it.
        model.set_attn_implementation("eager")
        self._check_division()
        return model

    def _check_division(self) -> None:
        ways = self._chips.grid.ways((SHARD, TENSOR))
        matrices = [weight for weight in self._specs if weight.ndim > 1]
        if all(xla.local_size(weight) * ways > weight.numel() for weight in matrices):
            cause = f"no matrix of this model can be divided {ways} ways evenly."
            raise InputError("parallel", cause, "Use a number of chips that divides its width, or ddp or hsdp.")
        share = sum(map(xla.local_size, matrices)) / sum(weight.numel() for weight in matrices)
        if share * ways > _NOTABLY_UNEVEN:
            warn(f"Some matrices cannot be divided {ways} ways evenly, so a chip holds {share:.0%} of the weights.")

    def shard(self, part: nn.Module, *, is_root: bool) -> None:
        chips, grid, config = self._chips, self._chips.grid, self.blueprint.config
        moved: dict[torch.Tensor, nn.Parameter] = {}  # So that tied weights stay tied.
        for path, layer in part.named_modules():
            for name, weight in list(layer.named_parameters(recurse=False)):
                if weight.device.type == "xla":
                    continue
                if weight not in moved:
                    shape = weight.shape
                    spec = (
                        table_spec(grid, shape) if is_root else block_spec(grid, config, f"{path}.{name}", layer, shape)
                    )
                    moved[weight] = self._place(weight, spec)
                setattr(layer, name, moved[weight])
            for name, buffer in layer.named_buffers(recurse=False):
                if buffer.device.type != "xla":
                    setattr(layer, name, chips.copy(buffer))
        if is_root:
            keep_accelerate_from_wrapping(part)
        else:
            part.register_forward_hook(self._steer)

    def _place(self, weight: nn.Parameter, spec: Spec) -> nn.Parameter:
        chips = self._chips
        placed = nn.Parameter(chips.scatter(weight.detach(), spec), weight.requires_grad)
        chips.mark(placed, spec)
        self._specs[placed] = spec
        if placed.requires_grad:
            placed.register_post_accumulate_grad_hook(lambda each: self._keep_divided(each, spec))
        return placed

    def _keep_divided(self, parameter: torch.Tensor, spec: Spec) -> None:
        """Between passes, too, a chip holds only its share of the gradient."""
        assert parameter.grad is not None
        self._chips.mark(parameter.grad, spec)

    def _steer(self, block: nn.Module, inputs: Any, output: Any) -> None:
        self._chips.steer(output[0] if isinstance(output, tuple) else output)

    def arguments(self, micro_batch: int, passes: int) -> dict[str, Any]:
        return {}

    def trainer(self, model: PreTrainedModel, args: TrainingArguments, **parts: Any) -> SpmdTrainer:
        length = self.blueprint.recipe.data.sequence_length
        split = StaticSplit(self.world, args.per_device_train_batch_size, args.gradient_accumulation_steps, length)
        loss = StaticLoss(model.get_output_embeddings(), self.bf16, self._chips, model.config)
        loss.check_mask(model, (torch.arange(4 * min(length, 16)).view(4, -1) * 7 + 3) % self.blueprint.tokenizer_size)
        return SpmdTrainer(model, args, self._chips, self._specs, **parts | {"split": split, "loss": loss})

    def state(self, trainer: Trainer) -> TrainingState:
        return SpmdState(trainer, self._chips)

    def observe(self, trainer: Trainer) -> Arrangement:
        grid, parameters = self._chips.grid, list(trainer.model.parameters())
        ways = max(parameter.numel() // xla.local_size(parameter) for parameter in parameters if parameter.numel())
        is_as_planned = ways == grid.ways((SHARD, TENSOR))
        return Arrangement(self.placement.strategy, grid.sizes[TENSOR]) if is_as_planned else Arrangement("ddp")

    def sizes(self, parameter: nn.Parameter) -> tuple[int, int]:
        return parameter.numel(), xla.local_size(parameter)
