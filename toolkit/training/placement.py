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
    chips: int = 0
    """Under XLA, the devices of all hosts. Each host then has one process, which drives all of its own."""

    @property
    def devices(self) -> int:
        return self.chips or self.size

    @property
    def strategy(self) -> str:
        """One device has nobody to share with, so it needs a strategy only in order to offload."""
        if self.devices > 1:
            return self.parallel.strategy
        return self.parallel.strategy.replace("hsdp", "fsdp") if self.parallel.offload else "single"

    @property
    def replicas(self) -> int:
        """How many copies of the model there are, each whole or sharded."""
        if self.strategy == "hsdp":
            return self.parallel.replicas or max(self.nodes, 2)
        return self.devices // self.parallel.tensor if self.strategy == "ddp" else 1
