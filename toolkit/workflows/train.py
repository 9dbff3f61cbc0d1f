"""Training a recipe in this process: check, prepare, train or continue, export."""

import os
from collections.abc import Sequence

from transformers import TrainerCallback

from toolkit.console import say
from toolkit.inference.sampling import Sampling
from toolkit.recipe.schema import Recipe
from toolkit.release.export import export_result
from toolkit.runs.access import check_writable
from toolkit.runs.checkpoints import Checkpoint
from toolkit.runs.continuation import record_to_continue
from toolkit.runs.folder import RunFolder
from toolkit.runs.lease import wait_until_free
from toolkit.runs.record import MODEL
from toolkit.runs.writer import RunWriter
from toolkit.training.hardware import choose_device
from toolkit.training.limits import Limits
from toolkit.training.session import Outcome, Run, fit
from toolkit.training.world import World
from toolkit.workflows.prepare import Preparation, prepare_run
from toolkit.workflows.sample import print_samples


def train(recipe: Recipe, limits: Limits, *, restart: bool = False, callbacks: Sequence[TrainerCallback] = ()) -> None:
    folder = RunFolder(recipe.output_dir)
    check_writable(folder)
    wait_until_free(folder)
    preparation = prepare_run(recipe)
    course = preparation.course
    with limits.catching_signals(), RunWriter(folder) as writer:
        if restart and not _is_requeued():
            writer.move_aside()
        record = record_to_continue(folder, recipe, preparation.fingerprints, course.timetable.max_steps)
        if record is None:
            say(f"This run is already finished. Its model is in {folder.location}/{MODEL}.")
            return
        say(preparation.describe_steps())
        world = World(choose_device(use_cpu=recipe.training.use_cpu))
        outcome = fit(course, Run(folder, record, writer), world, limits, callbacks)
        _conclude(writer, outcome, preparation)
    if outcome.paused_because is None:
        _show_samples(recipe)


def _is_requeued() -> bool:
    """A scheduler repeats the command as it was typed, and must not throw the run away each time."""
    return any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def _conclude(writer: RunWriter, outcome: Outcome, preparation: Preparation) -> None:
    progress, blueprint = outcome.progress, preparation.course.blueprint
    if outcome.paused_because:
        writer.end("paused", outcome.paused_because)
        say(f"Paused at step {progress.step:,}: {outcome.paused_because}. Run the command again to continue.")
        return
    step = (blueprint.recipe.training.load_best_model_at_end and progress.best_step) or progress.step
    export_result(Checkpoint(writer.folder, step), blueprint, preparation.tokenizer)
    reason = "the validation loss stopped falling" if progress.stopped_early else None
    writer.end("finished", reason)
    ending = f"Finished early at step {progress.step:,}: {reason}." if reason else "Finished."
    say(f"{ending} The model of step {step:,} is in {writer.folder.location}/{MODEL}.")


def _show_samples(recipe: Recipe) -> None:
    if samples := recipe.samples:
        how = Sampling(samples.max_new_tokens, samples.temperature, samples.top_k, seed=recipe.training.seed)
        chat, use_cpu = recipe.task == "sft", recipe.training.use_cpu
        say("Sample:" if len(samples.prompts) == 1 else "Samples:")
        print_samples(recipe.output_dir, samples.prompts, how, chat=chat, use_cpu=use_cpu, show_question=True)
