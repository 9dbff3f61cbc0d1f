"""The Trainer subclass: the whole run is one pass over the steps, and every loss is a mean over label tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from transformers import DefaultFlowCallback, PrinterCallback, TrainerControl, TrainingArguments

from toolkit.data.order import BatchOrder
from toolkit.data.rows import Row
from toolkit.training.batches import Batch, Share, Split, read_shares
from toolkit.training.loss import NextTokenLoss
from toolkit.training.progress import Meter, check_finite
from toolkit.training.world import World
from toolkit.upstream.trainer import SteppingTrainer


class RecipeTrainer(SteppingTrainer):
    control: TrainerControl
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        *,
        order: BatchOrder,
        split: Split,
        validation: Sequence[Row] | None,
        loss: NextTokenLoss,
        meter: Meter,
        world: World,
    ) -> None:
        super().__init__(model, args)
        self.remove_callback(DefaultFlowCallback)
        self.remove_callback(PrinterCallback)
        self._order = order
        self._split = split
        self._validation = validation
        self.loss = loss
        self._meter = meter
        self._world = world

    def get_train_dataloader(self) -> Iterator[Share]:
        """A generator, so that it starts from wherever a callback has restored the run to."""
        args = self.args
        self._meter.restart_clock()
        if not self.control.should_training_stop:
            steps, ahead = range(self.state.global_step, args.max_steps), args.dataloader_num_workers
            yield from read_shares(self._order, self._split, steps, ahead=ahead, pin=args.dataloader_pin_memory)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> tuple[int, ...]:
        steps, rows_per_step = args.max_steps, self.get_total_train_batch_size(args)
        rows, passes = steps * rows_per_step, steps * args.gradient_accumulation_steps
        return 1, steps, rows, rows, rows_per_step, passes, steps

    def get_batch_samples(self, epoch_iterator: Iterator[Share], *_: Any) -> tuple[list[Batch], int | None]:
        share = next(epoch_iterator, None)
        if share is None:
            return [], None
        labels, tokens = map(int, self._world.total([share.labels, share.tokens]))
        self._meter.begin_step(labels, tokens)
        return [self._on_device(batch) for batch in share.micro_batches], labels

    def _on_device(self, batch: Batch) -> Batch:
        """Trainer's own copy would make the host wait for the device, however the batch is pinned."""
        return {key: tensor.to(self._world.device, non_blocking=True) for key, tensor in batch.items()}

    def compute_loss(self, model: nn.Module, inputs: Batch, *, num_items_in_batch: int) -> torch.Tensor:
        summed = self.loss(model, inputs)
        self._meter.add_loss(summed)
        # Gradients are averaged over the ranks, and what is wanted is their sum.
        return summed * (self._world.data_size / num_items_in_batch)

    def finish_step(self, grad_norm: torch.Tensor | float, learning_rate: float) -> None:
        self._meter.end_step(grad_norm)
        if self.control.should_log:
            self.log({**self._meter.report(), "learning_rate": learning_rate})
        if self.control.should_evaluate:
            self.evaluate()
        if self.control.should_save or self.control.should_training_stop:
            self._meter.settle()
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)

    @torch.no_grad()
    def evaluate(self, **_: Any) -> dict[str, float]:
        """The loss on the validation rows, each counted once whatever the number of ranks."""
        assert self._validation is not None
        self._meter.settle()
        self.model_wrapped.eval()
        world = self._world
        rows_per_pass = self.args.per_device_eval_batch_size * world.data_size
        split = Split(world.data_rank, world.data_size, passes=1, length=self._split.length)
        summed, labels = torch.zeros((), dtype=torch.float64, device=world.device), 0
        with self._meter.paused():
            for start in range(0, len(self._validation), rows_per_pass):
                indices = range(start, min(start + rows_per_pass, len(self._validation)))
                share = split.share([self._validation[index] for index in indices])
                summed += self.loss(self.model_wrapped, self._on_device(share.micro_batches[0]))
                labels += share.labels
            total_loss, total_labels = world.total([summed.item(), labels])
        check_finite(total_loss, "validation loss", self.state.global_step)
        metrics = {"eval_loss": total_loss / total_labels}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Stock Trainer also keeps every line in memory, and closes with a summary of figures that we do not use.
        if "train_runtime" not in logs:
            self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def floating_point_ops(self, inputs: Batch) -> int:
        """Nothing reads this, and stock Trainer counts the parameters anew for every pass."""
        return 0
