"""Which checkpoints are kept."""

import pytest

from toolkit.runs.checkpoints import Checkpoint, Retention, complete_steps, rotate
from toolkit.runs.folder import RunFolder
from toolkit.runs.record import Fingerprints, RunRecord


def save(folder, step, *, run_id="ours", only_as_best=False):
    checkpoint = Checkpoint(folder, run_id, step)
    checkpoint.commit({"rank-00000.bin": checkpoint.write("rank-00000.bin", b"values")}, only_as_best=only_as_best)


def record(saved_step, best_step=None):
    fingerprints = Fingerprints(data="", base_model=None)
    return RunRecord(run_id="ours", max_steps=9, saved_step=saved_step, best_step=best_step, fingerprints=fingerprints)


@pytest.mark.parametrize(
    ("newest", "every_steps", "best_step", "only_as_best", "kept"),
    [
        (None, None, None, [], [1, 2, 3, 4, 5, 6]),
        (2, None, None, [], [5, 6]),
        (1, None, 2, [], [2, 6]),
        (2, 2, 1, [], [1, 2, 4, 5, 6]),
        (None, None, 5, [3, 5], [1, 2, 4, 5, 6]),
        (1, None, 6, [5, 6], [4, 6]),
    ],
)
def test_the_newest_the_best_and_the_milestones_stay(tmp_path, newest, every_steps, best_step, only_as_best, kept):
    folder = RunFolder(str(tmp_path))
    for step in range(1, 7):
        save(folder, step, only_as_best=step in only_as_best)
    rotate(folder, record(6, best_step), Retention(newest, every_steps))
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == kept


def test_rotation_removes_nothing_that_is_not_this_runs(folder):
    save(folder, 1, run_id="theirs")
    for step in (2, 3, 5):
        save(folder, step)
    for name in ("notes.txt", "step-00000002/notes.txt", "step-2/state.json", "step-00000003.bak/state.json"):
        folder.write(f"checkpoints/{name}", b"mine")
    for torn in ("rank-00001.bin", ".partial-0a1b"):
        folder.write(f"checkpoints/step-00000004/{torn}", b"torn")
    rotate(folder, record(5), Retention(1, None))
    left = {"notes.txt", "step-00000001", "step-00000002", "step-2", "step-00000003.bak", "step-00000005"}
    assert set(folder.entries("checkpoints")) == left
    assert list(folder.entries("checkpoints/step-00000002")) == ["notes.txt"]
    assert (complete_steps(folder, "ours"), complete_steps(folder, "theirs")) == ([5], [1])


def test_nothing_is_removed_while_the_newest_is_not_whole(tmp_path):
    folder = RunFolder(str(tmp_path))
    for step in (1, 2, 3):
        save(folder, step)
    folder.write("checkpoints/step-00000003/rank-00000.bin", b"cut")
    rotate(folder, record(3), Retention(1, None))
    assert complete_steps(folder, "ours") == [1, 2]
