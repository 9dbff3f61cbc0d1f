"""`toolkit status`."""

import json
from dataclasses import asdict

from toolkit.cli.common import JsonOption, RunArgument


def status(run: RunArgument, as_json: JsonOption = False) -> None:
    """Show a run's state and progress."""
    from toolkit.runs.folder import RunFolder
    from toolkit.runs.status import read_status

    found = read_status(RunFolder(run, "RUN"))
    if as_json:
        print(json.dumps(asdict(found)))
        return
    lines = {
        "state": found.state + (f": {found.reason}" if found.reason else ""),
        "step": found.max_steps and f"{found.step:,} of {found.max_steps:,}",
        "loss": found.loss and f"{found.loss:.4f}",
        "validation loss": found.eval_loss and f"{found.eval_loss:.4f}",
        "best step": found.best_step,
        "checkpoints": ", ".join(map(str, found.checkpoints)) or "none",
        "parameters": found.parameters and f"{found.parameters:,} ({found.trainable_parameters:,} trained)",
        "processes": found.world_size and f"{found.world_size} ({found.strategy}, {found.precision})",
    }
    for name, value in lines.items():
        if value is not None:
            print(f"{name:<17}{value}")
