"""The command as a user types it."""

import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support.runs import TOOLKIT, logged, pretrain_recipe, sft_recipe, toolkit


def assert_explained(result, folder, *pieces):
    assert all(piece in result.stderr for piece in pieces), result.stderr
    assert "Traceback" not in result.stderr
    assert not (folder / "run").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "demo", "training.max_step=1"]])
def test_help_and_recipe_errors_need_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", *TOOLKIT[1:], *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == (0 if "--help" in arguments else 2)
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("arguments", "pieces"),
    [
        (["training.lerning_rate=1"], ["training.lerning_rate", "learning_rate"]),
        (["data.train=$NOT_SET/text.txt"], ["NOT_SET"]),
        (["--time-limit", "30"], ["--time-limit", "15min"]),
        (["data.train=absent.txt"], ["data.train", "absent.txt"]),
    ],
)
def test_wrong_input_exits_2_with_one_message_and_no_run_folder(tmp_path, arguments, pieces):
    assert_explained(toolkit("train", pretrain_recipe(tmp_path), *arguments, status=2), tmp_path, *pieces)


def test_a_mistake_that_only_the_model_shows_is_traced_to_its_line(tmp_path):
    recipe = sft_recipe(tmp_path)
    recipe.write_text(recipe.read_text().replace('"all-linear"', '["query"]'))
    line = next(number for number, text in enumerate(recipe.read_text().splitlines(), 1) if "query" in text)
    result = toolkit("train", recipe, status=2)
    assert_explained(result, tmp_path, f"sft.yaml:{line}", "`query` matches nothing", "q_proj")
    assert "Tokenising" not in result.stderr


def test_a_terminal_gets_a_bar_and_the_run_can_be_inspected_and_sampled(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*TOOLKIT, "train", pretrain_recipe(tmp_path)], stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):  # How a terminal says that its program has ended.
            while piece := os.read(ours, 4096):
                screen += piece
    os.close(ours)
    assert process.returncode == 0
    assert all(piece in screen.decode() for piece in ("━", "8/8", "loss", "tokens/s", "left"))
    assert "8 steps (" in screen.decode()

    status = json.loads(toolkit("status", tmp_path / "run", "--json").stdout)
    assert (status["state"], status["step"], status["checkpoints"]) == ("finished", 8, [8])
    assert status["loss"] == logged(tmp_path / "run")[8]
    text = toolkit("sample", tmp_path / "run", "--prompt", "The ", "--max-new-tokens", 5, "--temperature", 0).stdout
    assert text.startswith("The ")
    assert len(text) == len("The ") + 5 + 1
