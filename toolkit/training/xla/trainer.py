"""The Trainer subclass under XLA, where operations are only recorded until `torch_xla.sync` launches them.

Trainer and Accelerate believe that they train on the host, so none of their own handling of XLA comes into play.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch_xla
from torch import nn
from transformers import TrainingArguments

from toolkit.data.rows import Row
from toolkit.models.seeds import seed_for
from toolkit.training.batches import Batch, Share
from toolkit.training.trainer import RecipeTrainer
from toolkit.training.xla.batches import StaticSplit
from toolkit.training.xla.chips import Chips
from toolkit.training.xla.grid import Spec
from toolkit.training.xla.optimizer import StaticAdamW
from toolkit.upstream import xla


class SpmdTrainer(RecipeTrainer):
    def __init__(
        self, model: nn.Module, args: TrainingArguments, chips: Chips, specs: Mapping[torch.Tensor, Spec], **parts: Any
    ) -> None:
        super().__init__(model, args, **parts)
        self._chips = chips
        self._static_split: StaticSplit = parts["split"]
        settings = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        self.optimizer_cls_and_kwargs = StaticAdamW, {"chips": chips, "specs": specs, **settings}
        if args.activation_checkpointing:
            args.activation_checkpointing = False
            xla.checkpoint_activations(model)

    def create_scheduler(self, *arguments: Any, **options: Any) -> Any:
        """The first turn after Accelerate has wrapped the optimizer, which would move any state to the host."""
        self.optimizer.optimizer.create_state()
        return super().create_scheduler(*arguments, **options)

    def get_batch_samples(self, epoch_iterator: Iterator[Share], *_: Any) -> tuple[list[Batch], int | None]:
        # One seed for all hosts, since they run one program that draws the masks of the whole batch.
        torch_xla.manual_seed(seed_for(self.args.seed, "step", self.state.global_step))
        return super().get_batch_samples(epoch_iterator)

    def _on_device(self, batch: Batch) -> Batch:
        return {key: self._chips.feed(rows, self._world.data_size) for key, rows in batch.items()}

    def compute_loss(self, model: nn.Module, inputs: Batch, *, num_items_in_batch: int) -> torch.Tensor:
        summed = self.loss(model, inputs)
        # Every host has the sum over all rows, and the meter adds up what the hosts give it.
        self._meter.add_loss(summed.detach() / self._world.data_size)
        return summed / self._chips.copy(torch.tensor(float(num_items_in_batch)))

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: int) -> torch.Tensor:
        super().training_step(model, inputs, num_items_in_batch)
        if not self.accelerator.sync_gradients:
            # Otherwise all passes would be one graph, with the activations of them all.
            torch_xla.sync()
        return torch.zeros(())  # Trainer adds these up on the host, for a summary that nothing reads.

    def finish_step(self, grad_norm: torch.Tensor | float, learning_rate: float) -> None:
        torch_xla.sync()
        super().finish_step(grad_norm, learning_rate)

    def _sum_validation(self, rows: Sequence[Row]) -> tuple[float, int]:
        world = self._world
        split = replace(self._static_split, micro_batch=self.args.per_device_eval_batch_size, passes=1)
        rows_per_pass = split.micro_batch * world.lanes * world.data_size
        losses, labels = [], 0
        for start in range(0, len(rows), rows_per_pass):
            share = split.share([rows[index] for index in range(start, min(start + rows_per_pass, len(rows)))])
            losses.append(self.loss(self.model, self._on_device(share.micro_batches[0])))
            labels += share.labels
            torch_xla.sync()
        return sum(map(float, losses)) / world.data_size, labels
