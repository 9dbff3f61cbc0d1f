"""The program that talks to Weights & Biases. It reads JSON lines: the run's options, then each step's scalars.

It ends with its input, so it also delivers the last steps of a training process that was killed.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

_FINISH_SECONDS = 120


def main() -> None:
    # A scheduler signals every process of a job, and training still logs while it pauses.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import wandb

    options = json.loads(sys.stdin.readline())
    (folder := Path(options["dir"], "wandb")).mkdir(parents=True, exist_ok=True)
    settings = wandb.Settings(
        console="off",
        silent=True,
        symlink=False,
        disable_git=True,
        finish_timeout=_FINISH_SECONDS,
        # These would describe this process, not the training.
        x_disable_meta=True,
        x_disable_stats=True,
    )
    run = wandb.init(**options, resume="allow", settings=settings)
    # Offline there is no server to ask how far the earlier launches came.
    note, next_step = folder / f"next-step-{run.id}", run.step
    if run.offline:
        with suppress(OSError, ValueError):
            next_step = int(note.read_text())
    print(json.dumps({"next_step": next_step, "url": None if run.offline else run.url}), file=answers, flush=True)
    for step, scalars in map(json.loads, sys.stdin):
        run.log(scalars, step=step, commit=True)
        note.write_text(str(step + 1))
    run.finish()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
