"""The time that a character model of nanoGPT's size takes to reach nanoGPT's loss on Tiny Shakespeare."""

import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.peers.machine import BF16
from benchmarks.peers.nanogpt import NanoGPT
from toolkit.recipe.load import load_recipe
from toolkit.training.limits import Limits
from toolkit.workflows.train import train

TARGET_LOSS = 1.88
_SIZES = {"n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": 64}
_ROWS, _WARMUP = 12, 100
# Steps and peak learning rate: as nanoGPT's README has them, and tuned to end near the target.
_NANOGPT = {"nanoGPT": (2000, 1e-3), "nanoGPT, tuned": (1200, 4e-3)}


@dataclass(frozen=True)
class Result:
    seconds: float
    """Of the training steps alone."""
    loss: float
    """On the last tenth of the text, in windows of 64 characters."""
    parameters: int


class Stopwatch(transformers.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self._started


def _toolkit(text: Path, seed: int, scratch: Path) -> Result:
    run, stopwatch = scratch / f"shakespeare-{seed}", Stopwatch()
    overrides = {"data.train": text, "data.cache": scratch / "cache", "output_dir": run}
    settings = [f"{key}={json.dumps(str(path))}" for key, path in overrides.items()]
    recipe = load_recipe("shakespeare-char-fast", [*settings, f"training.seed={seed}"])
    train(recipe, Limits(), callbacks=[stopwatch])
    record = json.loads((run / "run.json").read_text())
    return Result(stopwatch.seconds, record["eval_loss"], record["parameters"])


def train_nanogpt(checkout: Path, text: Path, seed: int, steps: int, peak: float) -> Result:
    characters, ids = torch.tensor([*map(ord, text.read_text())]).unique(return_inverse=True)
    training, held_out = ids.split(len(ids) * 9 // 10)
    windows = training.unfold(0, _SIZES["n_positions"] + 1, 1)
    torch.manual_seed(seed)
    peer = NanoGPT(checkout, _SIZES, len(characters), bf16=BF16, compiled=False)
    started = time.perf_counter()
    for step in range(steps):
        cosine = 0.55 + 0.45 * math.cos(math.pi * (step - _WARMUP) / (steps - _WARMUP))
        rate = peak * ((step + 1) / (_WARMUP + 1) if step < _WARMUP else cosine)
        peer.step(windows[torch.randint(len(windows), (_ROWS,))], rate)
    seconds = time.perf_counter() - started
    windows = held_out.unfold(0, _SIZES["n_positions"] + 1, _SIZES["n_positions"])
    with torch.no_grad():
        loss = sum(peer.loss(rows).item() * len(rows) for rows in windows.split(32)) / len(windows)
    return Result(seconds, loss, sum(parameter.numel() for parameter in peer.parameters))


def measure(text: Path, checkout: Path, seeds: int, scratch: Path) -> dict[str, Any]:
    """All train in this process, so nanoGPT has the toolkit's allocator settings too."""
    results: dict[str, list[Result]] = {name: [] for name in ("toolkit", *_NANOGPT)}
    for seed in range(seeds):
        results["toolkit"].append(_toolkit(text, seed, scratch))
        for name, (steps, peak) in _NANOGPT.items():
            results[name].append(train_nanogpt(checkout, text, seed, steps, peak))
    seconds = {name: median(result.seconds for result in found) for name, found in results.items()}
    return {
        "title": f"Time to a validation loss of {TARGET_LOSS} on Tiny Shakespeare",
        "contenders": {
            name: {
                "seconds": seconds[name],
                "spread": (max(one.seconds for one in found) - min(one.seconds for one in found)) / seconds[name],
                "losses": [round(one.loss, 4) for one in found],
                "parameters": found[0].parameters,
            }
            for name, found in results.items()
        },
        "ratios": {
            "sooner": seconds["nanoGPT"] / seconds["toolkit"],
            "sooner_than_tuned": seconds["nanoGPT, tuned"] / seconds["toolkit"],
            "worst_loss": max(result.loss for result in results["toolkit"]),
        },
        "targets": {"sooner": 4, "worst_loss": TARGET_LOSS},
    }
