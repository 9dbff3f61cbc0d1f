"""From a setting and the size of its data to the plan."""

import math

from toolkit.data.census import Census
from toolkit.planning.findings import Length, Plan
from toolkit.planning.memory import estimate_memory
from toolkit.planning.micro_batch import choose_micro_batch
from toolkit.planning.remedies import fits
from toolkit.planning.setting import Setting
from toolkit.planning.state import checkpoint_bytes
from toolkit.planning.timing import estimate_timing
from toolkit.recipe.schema import Recipe
from toolkit.training.timetable import Timetable, make_timetable


def plan_timetable(recipe: Recipe, census: Census | None) -> Timetable | None:
    """None where it depends on data that could not be counted."""
    training, per_epoch = recipe.training, None
    if not any(source.weight for source in recipe.data.train):
        if census is None and not training.max_steps:
            return None
        per_epoch = math.ceil(census.train.rows / training.global_batch_size) if census else training.max_steps
    return make_timetable(training, per_epoch, has_validation=recipe.data.validation is not None)


def make_plan(setting: Setting, census: Census | None, timetable: Timetable | None, steps_done: int) -> Plan:
    recipe, inventory = setting.recipe, setting.inventory
    length = _length(recipe, census, timetable, steps_done) if timetable else None
    timing = estimate_timing(setting, length) if length else None
    micro_batch = choose_micro_batch(setting)
    saves_midway = timetable is None or timing is None or _saves_midway(timetable, timing.seconds)
    memory = estimate_memory(setting, micro_batch, saves_midway=saves_midway)
    return Plan(
        target=setting.target,
        parameters=inventory.parameters,
        trainable_parameters=inventory.trainable_parameters,
        layout=setting.describe(),
        bf16=setting.bf16,
        global_batch=recipe.training.global_batch_size,
        sequence_length=recipe.data.sequence_length,
        micro_batch=micro_batch,
        passes=setting.passes(micro_batch),
        memory=memory,
        fits=fits(memory, setting.target),
        checkpoint_bytes=checkpoint_bytes(setting),
        estimated=census is None or census.fingerprint is None,
        length=length,
        timing=timing,
    )


def _length(recipe: Recipe, census: Census | None, timetable: Timetable, steps_done: int) -> Length:
    steps, batch, per_epoch = timetable.max_steps, recipe.training.global_batch_size, timetable.steps_per_epoch
    if census is None:
        return Length(steps, steps_done, None, None)
    counts = census.train
    # An epoch's last batch may be short.
    rows = steps // per_epoch * counts.rows + steps % per_epoch * batch if per_epoch else steps * batch
    return Length(steps, steps_done, round(rows * counts.tokens / counts.rows), per_epoch and steps / per_epoch)


def _saves_midway(timetable: Timetable, seconds: float) -> bool:
    best_every = timetable.evaluate_every if timetable.saves_best and timetable.evaluates else None
    periods = filter(None, (timetable.save_every, timetable.retention.every_steps, best_every))
    is_timed = timetable.save_seconds is not None and seconds >= timetable.save_seconds / 2
    return is_timed or any(period < timetable.max_steps for period in periods)
