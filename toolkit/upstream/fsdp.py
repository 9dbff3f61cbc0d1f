"""Workarounds for FSDP2. Its test is tensor parallelism under `ddp` in tests/training/test_strategies.py."""

from typing import Any


def avoid_averaging_over_one_rank(sharded: Any) -> None:
    """NCCL may average wrongly in a group of one, and torch 2.9 asks it to where each replica is a single shard."""
    sharded.set_force_sum_reduction_for_comms(True)
