"""The ways to divide a model among processes."""

from toolkit.models.blueprint import Blueprint
from toolkit.training.placement import Placement
from toolkit.training.strategies.replicated import Replicated
from toolkit.training.strategies.sharded import Sharded
from toolkit.training.strategies.strategy import Strategy
from toolkit.training.world import World
from toolkit.upstream.allocator import return_freed_tensors


def choose_strategy(placement: Placement, world: World, blueprint: Blueprint, *, bf16: bool) -> Strategy:
    if placement.chips:
        from toolkit.training.xla.strategy import Spmd

        return Spmd(placement, world, blueprint, bf16)
    is_whole = placement.strategy in ("single", "ddp") and placement.parallel.tensor == 1
    if not is_whole and world.device.type == "cpu":
        return_freed_tensors()
    if placement.strategy.startswith("zero"):
        from toolkit.training.strategies.zero import Zero

        return Zero(placement, world, blueprint, bf16)
    return (Replicated if is_whole else Sharded)(placement, world, blueprint, bf16)
