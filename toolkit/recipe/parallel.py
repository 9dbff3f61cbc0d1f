"""The `parallel` section."""

from typing import Literal

from pydantic import PositiveInt

from toolkit.errors import InputError
from toolkit.recipe.section import Section

Strategy = Literal["ddp", "fsdp", "hsdp", "zero2", "zero3"]


class ParallelConfig(Section):
    """How the work is divided among processes. It changes memory and speed, never the result."""

    strategy: Strategy = "ddp"
    """`ddp` copies the model to each process; the others shard it, or with `zero2` its optimizer and gradients."""
    replicas: PositiveInt | None = None
    """Under `hsdp`, the copies of the sharded model. The default is one for each node, or two on a single node."""
    tensor: PositiveInt = 1
    """Split each layer among this many processes, for architectures that have a plan for it."""
    offload: bool = False
    """Keep the sharded state in host memory, and step the optimizer there."""


def check_divisible(key: str, count: int, ways: int) -> None:
    """`key` is a size in the model's config that `parallel.tensor` splits."""
    if count % ways:
        cause = f"the model's {key} of {count} cannot be split {ways} ways."
        raise InputError("parallel.tensor", cause, f"Choose a divisor of {count}.")
