import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.runs import logged, pretrain_recipe, read_bytes, train_here
from tests.support.xla import DEVICES, needs_xla

pytestmark = needs_xla

SETTINGS = ("training.max_steps=1000", "training.global_batch_size=7", "training.eval_steps=2")


def start_hosts(stack, folder, *arguments):
    folder.mkdir()
    hosts = []
    for rank in range(2):
        command = [sys.executable, "-m", "tests.support.xla_host", folder, rank, "train", *arguments]
        options = {"env": os.environ | DEVICES | {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": Path(__file__).parents[3]}
        hosts.append(subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, **options))
        stack.enter_context(hosts[-1])
        stack.callback(hosts[-1].kill)
    return hosts


def finish(hosts):
    said = [host.communicate(timeout=600)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], said
    return said


def has_logged(run):
    with suppress(FileNotFoundError):
        return bool(logged(run))


def test_two_hosts_save_when_one_is_preempted_and_go_on_with_another_mesh(tmp_path, gcs_url):
    recipe, run = pretrain_recipe(tmp_path, "llama"), f"{gcs_url}/run"
    arguments = (recipe, f"output_dir={run}", *SETTINGS, "parallel.strategy=fsdp")
    with ExitStack() as stack:
        hosts = start_hosts(stack, tmp_path / "first", *arguments)
        while not has_logged(run) and all(host.poll() is None for host in hosts):
            time.sleep(0.2)
        hosts[1].send_signal(signal.SIGTERM)
        main, other = finish(hosts)
        assert "a signal came" in main
        assert "This is host 1 of 2" in other and "tokens/s" not in other
        paused = max(logged(run))
        files = json.loads(read_bytes(run, f"checkpoints/step-{paused:08}/manifest.json"))["files"]
        assert files["rank-00000.bin"]["size"] == pytest.approx(files["rank-00001.bin"]["size"], rel=0.05)
        finish(start_hosts(stack, tmp_path / "second", *arguments, "parallel.tensor=2", "--stop-at-step", paused + 3))
    train_here(recipe, *SETTINGS, output_dir=run, stop_at_step=paused + 5)
    unbroken = train_here(recipe, *SETTINGS, stop_at_step=paused + 5)
    assert [each["world_size"] for each in json.loads(read_bytes(run, "run.json"))["attempts"]] == [4, 4, 1]
    for key in ("loss", "eval_loss", "tokens"):
        assert logged(run, key) == pytest.approx(logged(unbroken, key), abs=1e-4)
