"""Real jobs that train a real recipe, each against the losses of one process that was never interrupted."""

import json
import sys
import time
from pathlib import Path

import pytest

from tests.support.resuming import first_steps, status_of
from tests.support.runs import logged, pretrain_recipe, train_here
from tests.support.slurm import wait_for
from toolkit.launch.slurm.script import job_script
from toolkit.recipe.site import BUNDLED_SITES, load_site

HOLDING = {"PYTHONPATH": str(Path(__file__).with_name("holding"))}
MULTI_NODE = BUNDLED_SITES / "multi-node.sh"
PATIENCE = 1200


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOOLKIT_CACHE", str(folder / "cache"))
        return pytest.approx(logged(train_here(pretrain_recipe(folder))), abs=1e-5)


def log_of(folder):
    return "".join(path.read_text() for path in folder.glob("logs/*"))


def script_for(folder, **profile):
    (folder / "site.yaml").write_text(json.dumps(profile))
    (script := folder / "site.sh").write_text(job_script(load_site(folder / "site.yaml")))
    return script


def assert_finishes(slurm, job, folder, reference, processes):
    assert slurm.wait(job, PATIENCE) == "COMPLETED", log_of(folder)
    assert logged(folder / "run") == reference
    status = status_of(folder / "run")
    assert (status.state, status.world_size) == ("finished", processes)
    assert "Traceback" not in log_of(folder)


def test_two_nodes_are_warned_save_requeue_and_finish(slurm, tmp_path, reference):
    command = [
        "-p",
        "gpu",
        "--gres=gpu:1",
        MULTI_NODE,
        pretrain_recipe(tmp_path),
        "parallel.strategy=fsdp",
        "--restart",
    ]
    job = slurm.sbatch(*command, cwd=tmp_path, variables=HOLDING)
    wait_for(lambda: (tmp_path / "held").exists() or not slurm.queued(), PATIENCE)
    assert slurm.queued(), log_of(tmp_path)
    # Every process is signalled, again and again, until the save is complete.
    while slurm.queued() and not list(tmp_path.glob("run/checkpoints/*/manifest.json")):
        slurm.run("scancel", "--batch", "--signal=USR1", job)
        slurm.run("scancel", "--signal=USR1", job)
        time.sleep(0.1)
    assert_finishes(slurm, job, tmp_path, reference, processes=2)
    assert (first_steps(tmp_path / "run"), slurm.field(job, "RestartCnt")) == ([0, 3], "1")


@pytest.mark.full
def test_a_real_time_limit(slurm, tmp_path, reference):
    script = script_for(tmp_path, nodes=2, time="5", warning="90s")
    job = slurm.sbatch(script, pretrain_recipe(tmp_path), cwd=tmp_path, variables=HOLDING)
    assert_finishes(slurm, job, tmp_path, reference, processes=2)
    assert "Paused at step 3: the job's time limit was near" in log_of(tmp_path)


@pytest.mark.full
def test_a_warning_during_start_up_in_apptainer(slurm, tmp_path, reference, apptainer):
    job = slurm.sbatch(
        script_for(tmp_path, container=apptainer, env={"PATH": f"{Path(sys.executable).parent}:$PATH"}),
        pretrain_recipe(tmp_path),
        cwd=tmp_path,
    )
    wait_for(lambda: list(tmp_path.glob(".toolkit-job-*/run")) or not slurm.queued())
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    assert_finishes(slurm, job, tmp_path, reference, processes=1)
    assert "Paused at step 0" in log_of(tmp_path)


@pytest.mark.full
def test_a_preemption_before_the_workers_have_started(slurm, tmp_path, reference):
    job = slurm.sbatch(script_for(tmp_path, nodes=2), pretrain_recipe(tmp_path), cwd=tmp_path)
    wait_for(lambda: "is ready" in log_of(tmp_path) or not slurm.queued(), PATIENCE)
    slurm.run("scancel", "--signal=TERM", job)
    assert_finishes(slurm, job, tmp_path, reference, processes=2)
    assert "SIGTERM: The launch was ended before training began." in log_of(tmp_path)


@pytest.mark.full
def test_two_jobs_at_once_one_of_them_with_a_task_for_each_gpu(slurm, tmp_path, reference):
    layouts = {"per-node": {"nodes": 2}, "per-gpu": {"gpus_per_node": 2, "tasks": "per-gpu"}}
    jobs = {}
    for name, profile in layouts.items():
        (folder := tmp_path / name).mkdir()
        jobs[folder] = slurm.sbatch(script_for(folder, **profile), pretrain_recipe(folder), cwd=folder)
    wait_for(lambda: all(slurm.field(job, "State") == "RUNNING" for job in jobs.values()))
    for folder, job in jobs.items():
        assert_finishes(slurm, job, folder, reference, processes=2)


@pytest.mark.full
def test_the_multi_node_script_as_it_stands(slurm, tmp_path, reference):
    job = slurm.sbatch("-p", "gpu", MULTI_NODE, pretrain_recipe(tmp_path), "training.use_cpu=true", cwd=tmp_path)
    assert_finishes(slurm, job, tmp_path, reference, processes=8)


@pytest.mark.full
def test_a_job_whose_gpus_torch_does_not_see_fails(slurm, tmp_path):
    job = slurm.sbatch(
        script_for(tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}),
        pretrain_recipe(tmp_path),
        "training.use_cpu=false",
        cwd=tmp_path,
    )
    assert slurm.wait(job) == "FAILED"
    assert "torch sees none" in log_of(tmp_path)
