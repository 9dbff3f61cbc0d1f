"""What an attempt really runs on, for `run.json` and for the user."""

import socket
from importlib.metadata import version

from transformers import TrainingArguments

from toolkit.runs.record import Attempt, RunRecord
from toolkit.training.hardware import device_name
from toolkit.training.trainer import RecipeTrainer
from toolkit.training.world import World

_LIBRARIES = ("trainer-toolkit", "torch", "transformers", "accelerate", "peft", "tokenizers")


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES}


def with_attempt(record: RunRecord, trainer: RecipeTrainer, world: World) -> RunRecord:
    parameters = list(trainer.model.parameters())
    attempt = Attempt(
        hosts=list(dict.fromkeys(world.gather(socket.gethostname()))),
        device=device_name(world.device),
        world_size=world.size,
        strategy="single",
        precision="bf16" if trainer.loss.bf16 else "fp32",
        parameters_on_rank0=sum(parameter.numel() for parameter in parameters),
        versions=library_versions(),
    )
    sizes = {
        "parameters": sum(parameter.numel() for parameter in parameters),
        "trainable_parameters": sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
    }
    return record.model_copy(update={**sizes, "attempts": [*record.attempts, attempt]})


def describe_attempt(record: RunRecord, args: TrainingArguments) -> str:
    attempt = record.attempts[-1]
    trained = f"{record.trainable_parameters:,} of " if record.trainable_parameters != record.parameters else ""
    devices = (
        f"{attempt.world_size} x {attempt.device} ({attempt.strategy})" if attempt.world_size > 1 else attempt.device
    )
    return (
        f"Training {trained}{record.parameters:,} parameters in {attempt.precision} on {devices}; "
        f"micro-batch {args.per_device_train_batch_size}, accumulation {args.gradient_accumulation_steps}."
    )
