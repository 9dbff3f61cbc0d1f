"""Training a recipe in this process: check, prepare, train or continue, export."""

from collections.abc import Sequence
from contextlib import nullcontext

from transformers import TrainerCallback

from toolkit.console import say
from toolkit.inference.in_training import sampling_callbacks
from toolkit.planning.micro_batch import micro_batch_for
from toolkit.recipe.schema import Recipe
from toolkit.release.destinations import check_destinations
from toolkit.release.result import export_result
from toolkit.release.setup import Setup
from toolkit.runs.access import check_writable
from toolkit.runs.cause import telling_cause
from toolkit.runs.changes import shared_settings
from toolkit.runs.continuation import record_to_continue
from toolkit.runs.folder import RunFolder
from toolkit.runs.lease import wait_until_free
from toolkit.runs.record import MODEL, RunRecord
from toolkit.runs.restart import restart_once
from toolkit.runs.trackers import check_trackers
from toolkit.runs.writer import RunWriter
from toolkit.training.callbacks.inspection import library_versions
from toolkit.training.combinations import check_combination
from toolkit.training.hardware import check_hardware
from toolkit.training.joining import check_agreement, check_shared, joined
from toolkit.training.limits import Limits
from toolkit.training.placement import Placement
from toolkit.training.session import Outcome, Run, fit
from toolkit.training.strategies import choose_strategy
from toolkit.training.strategies.strategy import Strategy
from toolkit.workflows.deliver import deliver
from toolkit.workflows.prepare import Preparation, prepare_run
from toolkit.workflows.sample import print_recipe_samples


def train(
    recipe: Recipe,
    limits: Limits,
    *,
    placement: Placement | None = None,
    restart: bool = False,
    callbacks: Sequence[TrainerCallback] = (),
) -> None:
    """What is slow or may fail happens before the processes meet, or after they have parted."""
    placement = placement or Placement(recipe.parallel)
    recipe = recipe.model_copy(update={"parallel": placement.parallel})
    folder, is_main = RunFolder(recipe.output_dir), placement.rank == 0
    check_combination(recipe, placement)
    if placement.strategy == "single" and recipe.parallel.strategy != "ddp":
        say(f"There is one process, so {recipe.parallel.strategy} has nothing to shard.")
    bf16 = check_hardware(recipe.training, placement.local_rank)
    if is_main:
        check_trackers(recipe)
        check_writable(folder)
        check_destinations(recipe, restart=restart)
        wait_until_free(folder)
    preparation = prepare_run(recipe)
    setup = Setup.of(preparation.course.blueprint, preparation.tokenizer) if is_main else None
    outcome = None
    with limits.catching_signals(), RunWriter(folder, setup.files()) if setup else nullcontext() as writer:
        with joined(placement, recipe.training) as world, telling_cause(folder, placement.rank):
            check_agreement(world, _facts(recipe, preparation, bf16))
            check_shared(world, folder)
            if record := world.first(_open_run(writer, preparation, restart) if writer else None):
                strategy = choose_strategy(placement, world, preparation.course.blueprint, bf16=bf16)
                outcome = _attempt(preparation, Run(folder, record, writer), strategy, limits, callbacks)
            else:
                say(f"This run is already finished. Its model is in {folder.location}/{MODEL}.")
        if writer and setup and outcome:
            _conclude(writer, outcome, preparation, setup)
    if is_main and not (outcome and outcome.paused_because):
        deliver(recipe)
        if outcome:
            print_recipe_samples(recipe)


def _attempt(
    preparation: Preparation, run: Run, strategy: Strategy, limits: Limits, callbacks: Sequence[TrainerCallback]
) -> Outcome:
    say(preparation.describe_steps())
    course, sampling = preparation.course, sampling_callbacks(strategy, preparation.tokenizer, run.writer)
    return fit(course, run, strategy, micro_batch_for(course, strategy), limits, [*callbacks, *sampling])


def _facts(recipe: Recipe, preparation: Preparation, bf16: bool) -> dict[str, object]:
    return {
        **shared_settings(recipe),
        **library_versions(),
        "the prepared data's fingerprint": preparation.fingerprints.data,
        "the base model's fingerprint": preparation.fingerprints.base_model,
        "bf16 in effect": bf16,
    }


def _open_run(writer: RunWriter, preparation: Preparation, restart: bool) -> RunRecord | None:
    if restart:
        restart_once(writer.folder)
    course = preparation.course
    steps = course.timetable.max_steps
    return record_to_continue(writer.folder, course.blueprint.recipe, preparation.fingerprints, steps)


def _conclude(writer: RunWriter, outcome: Outcome, preparation: Preparation, setup: Setup) -> None:
    progress, blueprint = outcome.progress, preparation.course.blueprint
    if outcome.paused_because:
        writer.end("paused", outcome.paused_because)
        say(f"Paused at step {progress.step:,}: {outcome.paused_because}. Run the command again to continue.")
        return
    step = (blueprint.recipe.training.load_best_model_at_end and progress.best_step) or progress.step
    writer.rotate(preparation.course.timetable.retention)  # A crash may have cut the last rotation short.
    export_result(writer, step, setup)
    reason = "the validation loss stopped falling" if progress.stopped_early else None
    writer.end("finished", reason, model_step=step)
    ending = f"Finished early at step {progress.step:,}: {reason}." if reason else "Finished."
    say(f"{ending} The model of step {step:,} is in {writer.folder.location}/{MODEL}.")
