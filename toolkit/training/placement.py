"""Where a launch has put this process. The launch layer fills it in, so nothing here imports torch."""

from dataclasses import dataclass

from toolkit.recipe.parallel import ParallelConfig


@dataclass(frozen=True)
class Placement:
    parallel: ParallelConfig
    """The recipe's, unless an Accelerate config overrides it."""
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nodes: int = 1
