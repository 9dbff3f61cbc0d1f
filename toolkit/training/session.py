"""One attempt at a run: the model, the trainer and its callbacks, put together and run."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from torch import nn
from transformers import TrainerCallback

from toolkit.console import say
from toolkit.data.order import BatchOrder
from toolkit.data.rows import Row
from toolkit.models.blueprint import Blueprint
from toolkit.models.build import build_model
from toolkit.runs.folder import RunFolder
from toolkit.runs.record import RunRecord
from toolkit.runs.writer import RunWriter
from toolkit.training.arguments import choose_micro_batch, training_arguments
from toolkit.training.batches import Split, StepShares
from toolkit.training.callbacks.best import BestStep
from toolkit.training.callbacks.cadence import Cadence
from toolkit.training.callbacks.checkpointing import Checkpointing
from toolkit.training.callbacks.display import Display
from toolkit.training.callbacks.pausing import Pausing
from toolkit.training.callbacks.recording import Recording
from toolkit.training.callbacks.resuming import Resuming
from toolkit.training.callbacks.seeding import Seeding
from toolkit.training.checkpoint.restoring import restore_newest
from toolkit.training.checkpoint.saver import Saver
from toolkit.training.checkpoint.state import TorchState
from toolkit.training.hardware import choose_bf16, choose_tf32
from toolkit.training.limits import Limits
from toolkit.training.loss import NextTokenLoss
from toolkit.training.probes import check_attention
from toolkit.training.progress import Meter, Progress
from toolkit.training.provenance import describe_attempt, with_attempt
from toolkit.training.timetable import Timetable
from toolkit.training.trainer import RecipeTrainer
from toolkit.training.world import World
from toolkit.upstream.model_internals import find_blocks


@dataclass(frozen=True)
class Course:
    """What is to be learnt, ready to be trained on any hardware."""

    blueprint: Blueprint
    order: BatchOrder
    validation: Sequence[Row] | None
    timetable: Timetable


@dataclass(frozen=True)
class Run:
    """Where it is kept. Only the main rank has a `writer`."""

    folder: RunFolder
    record: RunRecord
    writer: RunWriter | None


@dataclass(frozen=True)
class Outcome:
    progress: Progress
    paused_because: str | None


def fit(course: Course, run: Run, world: World, limits: Limits, extra: Sequence[TrainerCallback] = ()) -> Outcome:
    """Train from the newest checkpoint until the run is finished or paused."""
    recipe, timetable, writer = course.blueprint.recipe, course.timetable, run.writer
    progress = Progress()
    with ExitStack() as stack:
        trainer = _make_trainer(course, world, progress, stack.enter_context(tempfile.TemporaryDirectory()))
        record = with_attempt(run.record, trainer, world)
        say(describe_attempt(record, trainer.args))
        state = TorchState(trainer)
        saver = stack.enter_context(Saver(state, run.folder, writer, timetable.retention, world, record))
        pausing = Pausing(limits, world, lambda: bool(writer and writer.stop_requested), lambda: saver.seconds)
        callbacks = [
            Resuming(lambda: restore_newest(state, run.folder, world, has_saved=record.saved_step > 0), progress),
            Seeding(world.data_rank),
            Cadence(timetable, world),
            pausing,
            BestStep(progress, recipe.training.early_stopping_patience),
            *extra,
            Checkpointing(saver, progress, saves_best=timetable.saves_best),
        ]
        if writer is not None:
            callbacks.append(Recording(writer, record, recipe, progress))
            callbacks.append(stack.enter_context(Display(plain=recipe.training.disable_tqdm)))
        for callback in callbacks:
            trainer.add_callback(callback)
        trainer.train()
    is_finished = progress.stopped_early or progress.step >= timetable.max_steps
    return Outcome(progress, None if is_finished else pausing.reason or "a callback stopped it")


def _make_trainer(course: Course, world: World, progress: Progress, scratch: str) -> RecipeTrainer:
    recipe = course.blueprint.recipe
    training, length = recipe.training, recipe.data.sequence_length
    bf16 = choose_bf16(training, world.device)
    micro_batch = choose_micro_batch(training, length, world)
    fixed_length = length if training.torch_compile else None
    split = Split.of(training.global_batch_size, micro_batch, world.data_rank, world.data_size, fixed_length)
    args = training_arguments(
        training,
        world,
        micro_batch=micro_batch,
        passes=split.passes,
        steps=course.timetable.max_steps,
        tf32=choose_tf32(training, world.device, bf16=bf16),
        scratch=scratch,
    )
    model = build_model(course.blueprint, world.device, bf16=bf16)
    loss = NextTokenLoss(model.get_output_embeddings(), bf16)
    check_attention(model, loss, recipe, world.device, course.blueprint.tokenizer_size)
    if training.torch_compile:
        _compile_blocks(model)
    shares, meter = StepShares(course.order, split), Meter(progress, world)
    return RecipeTrainer(model, args, shares=shares, validation=course.validation, loss=loss, meter=meter, world=world)


def _compile_blocks(model: nn.Module) -> None:
    """Blocks are alike, so one compilation serves them all. In place, so that parameters keep their names."""
    for block in find_blocks(model).values() or [model]:
        block.compile()
