"""A run that crashes after its checkpoint and goes on, and TensorBoard's own reading of a run."""

import tempfile
from pathlib import Path

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from tests.support.resuming import AfterStep
from tests.support.runs import train_here
from toolkit.runs.folder import RunFolder


def crash_and_continue(recipe, *overrides, **options):
    """Steps 5 and 6 are logged twice."""
    overrides = ("training.save_steps=4", "training.eval_steps=4", *overrides)
    with pytest.raises(ZeroDivisionError):
        train_here(recipe, *overrides, callbacks=[AfterStep({7: lambda: 1 / 0})], **options)
    return train_here(recipe, *overrides, **options)


def tensorboard_curves(run):
    """Each tag's steps and values. Both of TensorBoard's readers must find the same steps."""
    folder = RunFolder(str(run))
    with tempfile.TemporaryDirectory() as copy:
        for name in folder.entries("tensorboard"):
            folder.download(f"tensorboard/{name}", Path(copy, name))
        events = event_accumulator.EventAccumulator(copy, {"scalars": 0}).Reload()
        tensors = plugin_event_accumulator.EventAccumulator(copy, {"tensors": 0}).Reload()
    curves = {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    for tag, curve in curves.items():
        assert [event.step for event in tensors.Tensors(tag)] == [step for step, _ in curve]
    return curves
