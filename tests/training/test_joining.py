import pytest

from tests.support.rehearsal import train_on
from tests.support.runs import TEXT, logged, pretrain_recipe
from tests.support.watching import claim_another_torch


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
