"""Checking, before the first step, that what is in effect is what was asked for."""

import socket
from importlib.metadata import version
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit.console import say
from toolkit.errors import RunError
from toolkit.runs.record import Attempt, RunRecord
from toolkit.training.hardware import device_name
from toolkit.training.probes import check_attention
from toolkit.training.strategies.strategy import Arrangement, Strategy
from toolkit.training.trainer import RecipeTrainer
from toolkit.training.tuning import tune

_LIBRARIES = ("trainer-toolkit", "torch", "transformers", "accelerate", "peft", "tokenizers")
_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16"}


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


class Inspection(TrainerCallback):
    """Adds what it finds to `record`, as a new attempt, and then turns on the fast paths that the model allows."""

    def __init__(self, trainer: RecipeTrainer, strategy: Strategy, outline: nn.Module, record: RunRecord) -> None:
        self._trainer = trainer
        self._strategy = strategy
        self._outline = dict(outline.named_parameters())
        self._record = record

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        trainer, strategy = self._trainer, self._strategy
        placement, world, blueprint = strategy.placement, strategy.world, strategy.blueprint
        seen: list[torch.dtype] = []
        with trainer.loss.head.register_forward_hook(lambda head, inputs, output: seen.append(output.dtype)):
            check_attention(trainer.model_wrapped, trainer.loss, blueprint, world.device)
        asked = "bf16" if strategy.bf16 else "fp32"
        arrangement, precision = strategy.observe(trainer), _PRECISIONS.get(seen[0], str(seen[0])) if seen else asked
        wanted = Arrangement(placement.strategy, placement.parallel.tensor, placement.parallel.offload)
        _verify("strategy", arrangement, wanted)
        if not placement.chips:  # Accelerate knows nothing of XLA's hosts.
            _verify("number of processes", trainer.accelerator.num_processes, placement.size)
        _verify("precision", precision, asked)
        outline = self._outline.values()
        self._record.parameters = sum(tensor.numel() for tensor in outline)
        self._record.trainable_parameters = sum(tensor.numel() for tensor in outline if tensor.requires_grad)
        attempt = Attempt(
            hosts=list(dict.fromkeys(world.gather(socket.gethostname()))),
            device=device_name(world.device),
            world_size=placement.devices,
            strategy=arrangement.strategy,
            tensor=arrangement.tensor,
            offload=arrangement.offload,
            precision=precision,
            parameters_on_rank0=self._local_parameters(),
            versions=library_versions(),
        )
        self._record.attempts.append(attempt)
        say(_describe(self._record, attempt, args))
        tune(trainer, strategy)

    def _local_parameters(self) -> int:
        """Counted as the model's own parameters are, although a quantized tensor packs several into each value."""
        sizes = ((name, *self._strategy.sizes(tensor)) for name, tensor in self._trainer.model.named_parameters())
        return sum(self._outline[name].numel() * local // whole for name, whole, local in sizes if whole)


def _verify(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise RunError(
            "the launch",
            f"the {what} in effect is {found}, although {wanted} was asked for.",
            "Unset any ACCELERATE_* variables, and launch with `toolkit train` or a generated Accelerate config.",
        )


def _describe(record: RunRecord, attempt: Attempt, args: TrainingArguments) -> str:
    trained = f"{record.trainable_parameters:,} of " if record.trainable_parameters != record.parameters else ""
    devices = attempt.device
    if attempt.strategy != "single":
        layout = attempt.strategy + f", tensor {attempt.tensor}" * (attempt.tensor > 1) + ", offload" * attempt.offload
        devices = f"{attempt.world_size} x {devices} ({layout})"
    return (
        f"Training {trained}{record.parameters:,} parameters in {attempt.precision} on {devices}; "
        f"micro-batch {args.per_device_train_batch_size}, accumulation {args.gradient_accumulation_steps}."
    )
