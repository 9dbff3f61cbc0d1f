"""A real SLURM cluster on loopback: two nodes with four fake GPUs each, in the partition `gpu`.

The `slurm` fixture points this test's environment at it, and cancels whatever the test leaves in the queue.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.services import SERVICES_FOLDER, free_port, missing_service

_SCRIPT = Path(__file__).with_name("slurm-cluster")
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")
_PREEMPTION = "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE"
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED")


class Cluster:
    def __init__(self, extra_conf=""):
        programs = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        if os.geteuid() or not all(shutil.which(name, path=programs) for name in _PROGRAMS):
            missing_service("SLURM needs root, and `apt-get install slurmctld slurmd slurm-client munge`.")
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))  # Short, since it holds sockets.
        self.environment = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._hurried = set()
        port = _three_free_ports()
        # A job's port follows from its id, and other clusters may share this loopback.
        settings = {
            "CLUSTER_PORT": str(port),
            "CLUSTER_EXTRA_CONF": f"FirstJobId={port * 100}\n{_PREEMPTION}\n{extra_conf}",
        }
        started = subprocess.run(
            [_SCRIPT, "up", self.folder], env=os.environ | settings, capture_output=True, text=True
        )
        assert started.returncode == 0, started.stderr

    def stop(self):
        subprocess.run([_SCRIPT, "down", self.folder], check=True)
        shutil.rmtree(self.folder)

    def run(self, *command, variables=None, **options):
        """The output of one of SLURM's commands, which has to succeed."""
        environment = os.environ | self.environment | (variables or {})
        done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def sbatch(self, *arguments, **options):
        return self.run("sbatch", "--parsable", *arguments, **options)

    def field(self, job, name):
        """A field of `squeue --Format`, also for a job that has ended."""
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:")

    def queued(self):
        """The ids of the jobs that wait or run."""
        return self.run("squeue", "--noheader", "--format=%i").split()

    def wait(self, job, seconds=120):
        """The state in which a job ends, however often it is requeued before."""

        def ending():
            self.hurry()
            return (state := self.field(job, "State")) in ENDED and state

        return wait_for(ending, seconds)

    def hurry(self):
        """SLURM holds a requeued job back for a while, which only slows a test down."""
        waiting = self.run("squeue", "--noheader", "--states=PENDING", "--Format=JobID,RestartCnt,Reason")
        for job, restarts, reason, *_ in map(str.split, waiting.splitlines()):
            if reason == "BeginTime" and (job, restarts) not in self._hurried:
                self._hurried.add((job, restarts))
                # Within the second in which it ended, a node would refuse the job's credential.
                update = ["scontrol", "update", f"JobId={job}", "StartTime=now+3"]
                subprocess.run(update, env=os.environ | self.environment, capture_output=True)  # It may have started.

    def cancel_all(self):
        if jobs := self.queued():
            self.run("scancel", *jobs)
            wait_for(lambda: not self.queued())


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Nothing came of it in {seconds} s."
        time.sleep(0.2)
    return result


def _three_free_ports():
    while True:
        first = free_port()
        with suppress(OSError, OverflowError), ExitStack() as stack:
            for port in range(first, first + 3):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


@pytest.fixture(scope="session")
def slurm_cluster():
    cluster = Cluster()
    yield cluster
    cluster.stop()


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    """Jobs find this environment's `toolkit`."""
    monkeypatch.setenv("SLURM_CONF", slurm_cluster.environment["SLURM_CONF"])
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    yield slurm_cluster
    slurm_cluster.cancel_all()


@pytest.fixture
def apptainer(tmp_path_factory, monkeypatch):
    """A profile's `container` for real Apptainer. The image is empty, and borrows this machine's programs."""
    program = shutil.which("apptainer") or shutil.which("apptainer", path=SERVICES_FOLDER)
    if program is None:
        missing_service("Apptainer is missing: run `make test`, or put conda-forge's apptainer on PATH.")
    image = tmp_path_factory.mktemp("image")
    for name in ("usr", "etc", "tmp", "proc", "sys", "dev", "root", "var/tmp"):
        (image / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(program).parent}")
    monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")
    binds = {"/usr", sys.base_prefix, str(Path(__file__).parents[2]), sys.prefix}
    return {"runtime": "apptainer", "image": str(image), "binds": sorted(binds)}
