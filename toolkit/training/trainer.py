"""The Trainer subclass: the whole run is one pass over the steps, and every loss is a mean over label tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import DefaultFlowCallback, PrinterCallback, TrainerControl, TrainingArguments

from toolkit.data.order import BatchOrder
from toolkit.data.rows import Row
from toolkit.training.batches import Batch, Share, Split, read_shares, to_device
from toolkit.training.gradients import clip_whole_gradients
from toolkit.training.loss import NextTokenLoss
from toolkit.training.optimization import Optimization
from toolkit.training.progress import Meter, check_finite
from toolkit.training.world import World
from toolkit.upstream.trainer import SteppingTrainer


class RecipeTrainer(SteppingTrainer):
    control: TrainerControl
    before_pass: Callable[[bool], None] | None = None
    """Is told whether the pass is the last of its step."""

    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        *,
        order: BatchOrder,
        split: Split,
        validation: Sequence[Row] | None,
        loss: NextTokenLoss,
        optimization: Optimization,
        meter: Meter,
        world: World,
    ) -> None:
        super().__init__(model, args, optimizer_cls_and_kwargs=optimization.optimizer(model))
        self.remove_callback(DefaultFlowCallback)
        self.remove_callback(PrinterCallback)
        self._order = order
        self.split = split
        self._validation = validation
        self.loss = loss
        self._optimization = optimization
        self._meter = meter
        self._world = world

    def create_scheduler(self, num_training_steps: int, optimizer: Optimizer | None = None) -> LRScheduler:
        self.lr_scheduler = self._optimization.schedule(optimizer or self.optimizer, self.args)
        return self.lr_scheduler

    def get_train_dataloader(self) -> Iterator[Share]:
        """A generator, so that it starts from wherever a callback has restored the run to."""
        args = self.args
        self._meter.restart_clock()
        if not self.control.should_training_stop:
            steps, ahead = range(self.state.global_step, args.max_steps), args.dataloader_num_workers
            device = self._world.device
            pin_for = device if args.dataloader_pin_memory and device.type == "cuda" else None
            yield from read_shares(self._order, self.split, steps, ahead=ahead, pin_for=pin_for)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> tuple[int, ...]:
        steps, rows_per_step = args.max_steps, self.get_total_train_batch_size(args)
        rows, passes = steps * rows_per_step, steps * args.gradient_accumulation_steps
        return 1, steps, rows, rows, rows_per_step, passes, steps

    def get_batch_samples(self, epoch_iterator: Iterator[Share], *_: Any) -> tuple[list[Batch], int | None]:
        with self._meter.stopwatch.waiting_for_data():
            share = next(epoch_iterator, None)
        if share is None:
            return [], None
        labels, tokens = map(int, self._world.total([share.labels, share.tokens]))
        self._meter.begin_step(labels, tokens)
        return [self._on_device(batch) for batch in share.micro_batches], labels

    def _on_device(self, batch: Batch) -> Batch:
        """Trainer's own copy would make the host wait for the device, however the batch is pinned."""
        return to_device(batch, self._world.device)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: int) -> torch.Tensor:
        """Stock Trainer visits every module and copies the batch again in each pass."""
        if not self.model.training or not model.training:
            model.train()
        if self.before_pass:
            self.before_pass(self.accelerator.sync_gradients)
        loss = self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
        if (period := self.args.torch_empty_cache_steps) and self.state.global_step % period == 0:
            torch.cuda.empty_cache()
        self.accelerator.backward(loss, **({"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}))
        return loss.detach()

    def compute_loss(self, model: nn.Module, inputs: Batch, *, num_items_in_batch: int) -> torch.Tensor:
        summed = self.loss(model, inputs)
        self._meter.add_loss(summed)
        # Gradients are averaged over the ranks, and what is wanted is their sum.
        return summed * (self._world.data_size / num_items_in_batch)

    def clip_gradients(self) -> torch.Tensor | None:
        is_divided = self.is_deepspeed_enabled or isinstance(self.model, FSDPModule)
        if is_divided or self._world.device.type not in ("cpu", "cuda"):
            return None
        return clip_whole_gradients(self._trained, self.args.max_grad_norm)

    @cached_property
    def _trained(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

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
        with self._meter.paused():
            total_loss, total_labels = self._world.total(self._sum_validation(self._validation))
        check_finite(total_loss, "validation loss", self.state.global_step)
        metrics = {"eval_loss": total_loss / total_labels}
        self.log(dict(metrics))
        with self._meter.paused():
            self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _sum_validation(self, rows: Sequence[Row]) -> tuple[float, int]:
        """This rank's summed loss and labels. Compiling the blocks once more for it would seldom pay."""
        rows_per_pass = self.args.per_device_eval_batch_size * self._world.data_size
        split = replace(self.split, passes=1, shape=None)
        summed, labels = torch.zeros((), dtype=torch.float64, device=self._world.device), 0
        with torch.compiler.set_stance("force_eager"):
            for start in range(0, len(rows), rows_per_pass):
                share = split.share([rows[index] for index in range(start, min(start + rows_per_pass, len(rows)))])
                summed += self.loss(self.model_wrapped, self._on_device(share.micro_batches[0]))
                labels += share.labels
        return summed.item(), labels

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        # Stock Trainer also keeps every line in memory, and closes with a summary of figures that we do not use.
        if "train_runtime" not in logs:
            self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def floating_point_ops(self, inputs: Batch) -> int:
        """Nothing reads this, and stock Trainer counts the parameters anew for every pass."""
        return 0
