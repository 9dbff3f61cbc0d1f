"""On PYTHONPATH, this holds a job's third step until the job is warned, however fast the machine is."""

import os
import time
from itertools import count
from pathlib import Path

if os.environ.get("RANK") == "0" and not Path("held").exists():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = count(1)

    def hold(*_):
        if next(steps) == 3 and not Path("held").exists():
            Path("held").touch()
            while not Path(os.environ["TOOLKIT_JOB"], "warned").exists():
                time.sleep(0.05)

    register_optimizer_step_post_hook(hold)
