"""Peak memory of each rank as a 1 GB Llama is sharded over more processes.

    python benchmarks/memory.py [--layers 20] [--processes 1 2 4] [--cases fsdp:weights fsdp:scratch zero3:weights]

Each figure is the highest resident set among the ranks, less what a process holds once its libraries are imported.
It runs on the CPU, on Linux. The exit status is 1 if a peak does not fall with the number of processes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from toolkit.upstream.startup import calm_libraries

PHASES = ("loading", "training", "saving")
CASES = ("fsdp:weights", "fsdp:scratch", "zero3:weights")


def llama(layers: int) -> dict[str, int]:
    return {"num_hidden_layers": layers, "hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}


def take_peak() -> int:
    """The most resident bytes since the last call."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    Path("/proc/self/clear_refs").write_text("5")
    return int(line.split()[1]) * 1024


def work(folder: Path, overrides: list[str]) -> None:
    """One rank: two steps, then the save of a pause."""
    from transformers import TrainerCallback

    from toolkit.console import console
    from toolkit.recipe.load import load_recipe
    from toolkit.training.limits import Limits
    from toolkit.training.placement import Placement
    from toolkit.workflows.train import train

    peaks = []

    class Sampler(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            peaks.append(take_peak())

        def on_save(self, *_: Any, **__: Any) -> None:
            peaks.append(take_peak())

    import_module("deepspeed")
    console.quiet, rank, size = True, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size == 1:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            del os.environ[name]
    recipe, idle = load_recipe(folder / "recipe.yaml", overrides), take_peak()
    train(recipe, Limits(stop_at_step=2), placement=Placement(recipe.parallel, rank, size, rank), callbacks=[Sampler()])
    (folder / f"peaks-{rank}.json").write_text(json.dumps([peak - idle for peak in (*peaks, take_peak())]))


def write_inputs(folder: Path, layers: int) -> int:
    """The text, the recipe and the stored model. Returns the model's size in bytes."""
    import transformers

    from toolkit.data.tokenizer import load_tokenizer
    from toolkit.recipe.load import load_recipe

    (folder / "text.txt").write_text(topics["specialnames"])
    recipe = {
        "task": "pretrain",
        "output_dir": "unused",
        "model": {"architecture": "llama", "config": llama(layers)},
        "tokenizer": {"train": "char"},
        "data": {"train": str(folder / "text.txt"), "sequence_length": 32},
        "training": {"global_batch_size": 4, "max_steps": 10, "bf16": False, "use_cpu": True},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    tokenizer = load_tokenizer(load_recipe(folder / "recipe.yaml"))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**llama(layers), vocab_size=len(tokenizer)))
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    return sum(parameter.nbytes for parameter in model.parameters())


def measure(folder: Path, strategy: str, start: str, processes: int) -> list[int]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    with tempfile.TemporaryDirectory(dir=folder) as run:
        overrides = [f"output_dir={run}", f"parallel.strategy={strategy}"]
        overrides += [f"model.name={folder}/model"] if start == "weights" else []
        command = [*launcher, f"--nproc-per-node={processes}", __file__, "--work", str(folder), *overrides]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    ranks = [json.loads((folder / f"peaks-{rank}.json").read_text()) for rank in range(processes)]
    return [max(phase) for phase in zip(*ranks, strict=True)]


@cache  # One process is the same under every strategy.
def report(folder: Path, strategy: str, start: str, processes: int, size: int) -> list[int]:
    peaks = measure(folder, strategy, start, processes)
    figures = "".join(f"{peak / size:10.2f}" for peak in peaks)
    print(f"{strategy if processes > 1 else 'single':10}{start:10}{processes:10}{figures}", flush=True)
    return peaks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--work", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    calm_libraries()
    if options.work:
        work(Path(options.work[0]), options.work[1:])
        return 0
    is_falling = True
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TOOLKIT_CACHE"] = f"{scratch}/cache"
        size = write_inputs(Path(scratch), options.layers)
        print(f"Peak of the fullest rank, in multiples of the model's {size / 1e9:.2f} GB")
        print(f"{'strategy':10}{'from':10}{'processes':>10}" + "".join(f"{phase:>10}" for phase in PHASES))
        for strategy, start in (case.split(":") for case in options.cases):
            rows = [report(Path(scratch), strategy if n > 1 else "ddp", start, n, size) for n in options.processes]
            is_falling &= all(more < fewer for phase in zip(*rows, strict=True) for fewer, more in pairwise(phase))
    return 0 if is_falling else 1


if __name__ == "__main__":
    sys.exit(main())
