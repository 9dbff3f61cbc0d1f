import os
from unittest.mock import MagicMock

import pytest
import torch

from tests.support.rehearsal import train_on
from tests.support.runs import TEXT, logged, pretrain_recipe
from tests.support.watching import claim_another_torch, require_groups_to_wait_777_seconds
from toolkit.recipe.parallel import ParallelConfig
from toolkit.recipe.training import TrainingConfig
from toolkit.training import joining
from toolkit.training.placement import Placement


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.learning_rate=0.5", "training.learning_rate: 0.001 on rank 0, 0.5 on rank 1"),
        ("data.train={folder}/other.txt", "the prepared data's fingerprint"),
        ("output_dir={folder}/elsewhere", "rank 1 does not see the same"),
    ],
)
def test_ranks_that_were_started_differently_stop_and_say_how(tmp_path, override, message):
    (tmp_path / "other.txt").write_text(TEXT[::-1])
    on_rank = {1: [override.format(folder=tmp_path)]}
    assert message in train_on(2, pretrain_recipe(tmp_path), tmp_path / "run", on_rank=on_rank, status=2)


def test_ranks_with_other_versions_stop(tmp_path):
    output = train_on(2, pretrain_recipe(tmp_path), tmp_path / "run", before=claim_another_torch, status=2)
    assert "on rank 0, 0.0 on rank 1" in output


def test_the_same_data_may_lie_elsewhere_on_each_node(tmp_path):
    (tmp_path / "copy.txt").write_text(TEXT)
    output = train_on(2, pretrain_recipe(tmp_path), tmp_path / "run", on_rank={1: [f"data.train={tmp_path}/copy.txt"]})
    assert len(logged(tmp_path / "run")) == 8
    assert output.count("step 8/8  loss") == 1


@pytest.mark.parametrize("strategy", ["fsdp", "zero2"])
def test_the_groups_that_a_strategy_adds_wait_as_long_as_the_recipe_says(tmp_path, strategy):
    settings = [f"parallel.strategy={strategy}", "training.ddp_timeout=777", "training.max_steps=1"]
    train_on(2, pretrain_recipe(tmp_path), tmp_path / "run", *settings, before=require_groups_to_wait_777_seconds)
    assert len(logged(tmp_path / "run")) == 1


@pytest.mark.parametrize(("gpus_in_sight", "index"), [(1, 0), (4, 3)])
def test_libraries_that_take_the_local_rank_for_a_gpu_find_this_tasks_own(monkeypatch, gpus_in_sight, index):
    """The GPUs and the process group are stand-ins; test_on_gpu.py has the real thing."""
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus_in_sight)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(joining, "dist", MagicMock(get_rank=lambda: 3, get_world_size=lambda: 4))
    with joining.joined(Placement(ParallelConfig(), rank=3, size=4, local_rank=3), TrainingConfig()) as world:
        assert world.device.index == int(os.environ["LOCAL_RANK"]) == index
