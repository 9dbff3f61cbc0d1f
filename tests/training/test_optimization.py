import pytest

from tests.support.runs import TEXT, logged, pretrain_recipe, train_here
from toolkit.errors import InputError


def rates(tmp_path, schedule, *overrides):
    """As shares of the peak, in a run that is paused and continued."""
    settings = [f"training.lr_scheduler_type={schedule}", "data.validation=null", *overrides]
    train_here(recipe := pretrain_recipe(tmp_path), *settings, stop_at_step=4)
    return [rate / 1e-3 for rate in logged(train_here(recipe, *settings), "learning_rate").values()]


def test_the_rate_falls_after_each_epoch(tmp_path):
    (short := tmp_path / "short.txt").write_text(TEXT[: 22 * 32])  # Three batches of up to 8 rows.
    found = rates(tmp_path, "step", "training.lr_scheduler_kwargs.gamma=0.85", f"data.train={short}")
    assert found == pytest.approx([1, 1, 1, 0.85, 0.85, 0.85, 0.7225, 0.7225])


def test_steps_of_a_given_size_follow_a_warmup(tmp_path):
    found = rates(
        tmp_path, "step", "training.lr_scheduler_kwargs={gamma: 0.5, step_size: 5}", "training.warmup_steps=2"
    )
    assert found == pytest.approx([0, 0.5, 1, 1, 1, 0.5, 0.5, 0.5])


def test_a_mixture_needs_a_step_size(tmp_path):
    mixture = f"data.train=[{{path: {tmp_path / 'text.txt'}, weight: 1}}]"
    with pytest.raises(InputError, match="step_size"):
        rates(tmp_path, "step", "training.lr_scheduler_kwargs.gamma=0.85", mixture)


@pytest.mark.parametrize(
    ("settings", "tail"),
    [
        ("", [1, 1, 1, 0.5]),
        ("num_decay_steps: 0.5", [1, 0.75, 0.5, 0.25]),
        ("num_decay_steps: 4", [1, 0.75, 0.5, 0.25]),
    ],
)
def test_the_decay_is_a_number_of_steps_or_a_share(tmp_path, settings, tail):
    kwargs = f"training.lr_scheduler_kwargs={{decay_type: linear, {settings}}}"
    assert rates(tmp_path, "warmup_stable_decay", kwargs, "training.warmup_steps=2") == pytest.approx(
        [0, 0.5, 1, 1, *tail]
    )
