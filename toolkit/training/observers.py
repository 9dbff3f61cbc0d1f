"""The callbacks that measure, record and show a run, and change nothing of it."""

from contextlib import ExitStack, closing

from transformers import PreTrainedModel, TrainerCallback

from toolkit.models.flops import flops_per_token
from toolkit.runs.record import RunRecord
from toolkit.runs.writer import RunWriter
from toolkit.training.callbacks.display import Display
from toolkit.training.callbacks.monitoring import Monitoring
from toolkit.training.callbacks.recording import Recording
from toolkit.training.callbacks.tracking import Tracking
from toolkit.training.callbacks.watchdog import Watchdog
from toolkit.training.monitoring.device import peak_flops
from toolkit.training.progress import Meter
from toolkit.training.strategies.strategy import Strategy


def observers(
    stack: ExitStack,
    strategy: Strategy,
    outline: PreTrainedModel,
    meter: Meter,
    record: RunRecord,
    writer: RunWriter | None,
) -> list[TrainerCallback]:
    """In order: Monitoring adds to a log what the later ones pass on, and Recording begins the record that they use."""
    recipe = strategy.blueprint.recipe
    training, flops = recipe.training, flops_per_token(outline, recipe.data.sequence_length)
    peak = peak_flops(strategy.world.device, strategy.placement.devices, bf16=strategy.bf16)
    monitoring = Monitoring(strategy.world, meter.stopwatch, flops, peak, use_cpu=training.use_cpu)
    stack.callback(monitoring.close)
    if writer is None:
        return [monitoring]
    return [
        monitoring,
        Recording(writer, record, recipe, meter.progress),
        stack.enter_context(closing(Tracking(writer, recipe, meter.progress))),
        stack.enter_context(closing(Watchdog(writer))),
        stack.enter_context(Display(plain=training.disable_tqdm)),
    ]
