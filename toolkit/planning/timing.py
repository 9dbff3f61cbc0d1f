"""How long a run takes, from its arithmetic and an assumed utilisation."""

import math

from toolkit.models.flops import flops_per_token
from toolkit.planning.findings import Length, Timing
from toolkit.planning.machine import time_cpu
from toolkit.planning.setting import Setting

_UTILISATION = {"cpu": 0.5, "gpu": 0.4, "tpu": 0.4}
# Recomputation adds a forward pass to the three passes' worth of work in a step.
_WITH_RECOMPUTATION = 0.75
_WITH_OFFLOAD_OR_QUANTIZATION = 0.7
# Starting, and the last save.
_SECONDS_LOST_IN_AN_ATTEMPT = 600


def estimate_timing(setting: Setting, length: Length) -> Timing | None:
    """None where the device's speed is unknown."""
    recipe, target = setting.recipe, setting.target
    if target.device is None:
        return None
    if target.kind == "cpu":
        peak = time_cpu(bf16=setting.bf16) * target.nodes
    elif not (peak := target.device.peak_flops(bf16=setting.bf16) * target.devices):
        return None
    utilisation = _UTILISATION[target.kind]
    if recipe.training.activation_checkpointing:
        utilisation *= _WITH_RECOMPUTATION
    if recipe.model.quantization or recipe.parallel.offload:
        utilisation *= _WITH_OFFLOAD_OR_QUANTIZATION
    positions = length.steps * recipe.training.global_batch_size * recipe.data.sequence_length
    tokens = (length.tokens or positions) * max(1 - length.steps_done / length.steps, 0)
    seconds = tokens * flops_per_token(setting.inventory.outline, recipe.data.sequence_length) / (peak * utilisation)
    attempts = None
    if limit := target.time_limit:
        attempts = max(math.ceil(seconds / max(limit - _SECONDS_LOST_IN_AN_ATTEMPT, limit / 2)), 1)
    return Timing(seconds, round(utilisation, 3), attempts)
