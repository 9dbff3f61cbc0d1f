"""What the tests of checkpoints share: a run with dropout, exact comparison, and ways to act in the middle of a run."""

import json
import time
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from tests.support.runs import exported_weights, logged, read_bytes
from toolkit.runs.folder import RunFolder
from toolkit.runs.status import read_status

DROPOUT = [f"model.config.{key}_pdrop=0.1" for key in ("resid", "embd", "attn")]
LOGGED = ("loss", "grad_norm", "learning_rate", "tokens", "eval_loss")


def assert_identical(run, expected):
    for key in LOGGED:
        assert logged(run, key) == logged(expected, key), key
    torch.testing.assert_close(exported_weights(run), exported_weights(expected), atol=0, rtol=0)


def assert_close(run, expected):
    for key in LOGGED:
        assert logged(run, key) == pytest.approx(logged(expected, key), abs=1e-5), key
    torch.testing.assert_close(exported_weights(run), exported_weights(expected), atol=1e-5, rtol=0)


def status_of(run):
    return read_status(RunFolder(str(run)))


def first_steps(run):
    """The step from which each launch went on. A run that started over would end with the right weights too."""
    return [attempt["first_step"] for attempt in json.loads(read_bytes(run, "run.json"))["attempts"]]


def checkpoint_folder(run, step):
    return Path(run) / "checkpoints" / f"step-{step:08d}"


def stored_tensors(run, step):
    return json.loads((checkpoint_folder(run, step) / "tensors.json").read_text())["tensors"]


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


class AfterStep(TrainerCallback):
    """Calls `actions[step]` when that step has been taken, before it is logged or saved."""

    def __init__(self, actions):
        self.actions = actions

    def on_step_end(self, args, state, control, **_):
        if action := self.actions.get(state.global_step):
            action()
