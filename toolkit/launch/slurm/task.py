"""Being a task of a generated job script. The two share a folder of notes, since a container has no SLURM commands."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from toolkit.errors import InputError
from toolkit.launch.layout import Address, Request
from toolkit.launch.ranks import Ranks, srun_ranks, srun_variables


@dataclass(frozen=True)
class Task:
    job_id: str
    notes: Path
    ranks: Ranks
    """Among srun's tasks, each of which is either a node's launcher or a worker."""
    gpus: int
    """On its node."""

    @property
    def warning(self) -> Path:
        return self.notes / "warned"

    @property
    def unfinished(self) -> Path:
        """While this exists, the script has the run continued, unless the job fails or is cancelled."""
        return self.notes / "unfinished"

    @property
    def failed(self) -> Path:
        """srun ends the other tasks with SIGTERM, and their status would pass for a preemption."""
        return self.notes / "failed"

    @property
    def run_note(self) -> Path:
        """Holds the run's `output_dir`."""
        return self.notes / "run"

    @property
    def log(self) -> str | None:
        path = os.fsdecode((self.notes / "log").read_bytes()).removesuffix("\n")
        return path if path.startswith("/") else None

    def complete(self, request: Request) -> Request:
        """The flags that make each task its node's launcher, unless srun has started the workers themselves."""
        for flag in ("nodes", "node_rank", "main_address"):
            if getattr(request, flag) is not None:
                remedy = "Remove it. For another number of nodes, write `sbatch --nodes N` before the script's name."
                raise InputError(f"--{flag.replace('_', '-')}", "In a job, the allocation decides this.", remedy)
        if self.ranks.size > self.ranks.nodes:
            return request
        request = replace(request, processes=request.processes or self.gpus or None)
        if self.ranks.nodes == 1:
            return request
        meeting = srun_variables(os.environ, self.ranks)
        address = Address(meeting["MASTER_ADDR"], int(meeting["MASTER_PORT"]))
        launch_id = f"{os.environ.get('SLURM_CLUSTER_NAME', '')}:{self.job_id}"
        return Request(request.processes, self.ranks.nodes, self.ranks.node_rank, str(address), launch_id)


def find_task() -> Task | None:
    if not (os.environ.get("TOOLKIT_JOB") and os.environ.get("SLURM_STEP_NUM_TASKS")):
        return None
    notes = Path(os.environ["TOOLKIT_JOB"])
    return Task(
        os.environ["SLURM_JOB_ID"], notes, srun_ranks(os.environ), int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    )


def check_job_gpus(seen: int) -> None:
    """A job that silently trained on its CPUs would be billed for idle GPUs."""
    if (task := find_task()) and task.gpus and not seen:
        raise InputError(
            "the job",
            f"It was given GPUs ({task.gpus} a node), and torch sees none.",
            "Check that torch is a CUDA build that suits the driver, or rehearse with training.use_cpu=true.",
        )
