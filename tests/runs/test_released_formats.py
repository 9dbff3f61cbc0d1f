import shutil
from pathlib import Path

import pytest

from tests.support.resuming import assert_close, first_steps
from tests.support.runs import train_here
from toolkit.runs.record import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_paused_run_of_each_format_ends_as_an_unbroken_one(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format-{version}", tmp_path / "copy"))
    train_here("run/recipe.yaml")
    assert first_steps("run") == [0, 5]
    assert_close("run", "unbroken")
    assert_close("run", train_here("run/recipe.yaml", output_dir="today"))
