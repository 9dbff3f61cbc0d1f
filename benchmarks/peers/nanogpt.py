"""The model and optimizer from a checkout of nanoGPT, stepped as its training script steps them."""

import importlib
import sys
from collections.abc import Mapping
from pathlib import Path

import torch


class NanoGPT:
    """It also gets what its script allows only on a GPU: bf16 and the fused AdamW."""

    def __init__(
        self, checkout: Path, sizes: Mapping[str, int], vocabulary: int, *, bf16: bool, compiled: bool
    ) -> None:
        sys.path.insert(0, str(checkout))
        theirs = importlib.import_module("model")
        shape = {key: sizes[key] for key in ("n_layer", "n_head", "n_embd")}
        config = theirs.GPTConfig(**shape, block_size=sizes["n_positions"], vocab_size=vocabulary, bias=False)
        self._device, self._bf16 = "cuda" if torch.cuda.is_available() else "cpu", bf16
        torch.set_float32_matmul_precision("high" if bf16 and self._device == "cuda" else "highest")
        model = theirs.GPT(config).to(self._device)
        self.parameters = list(model.parameters())
        self._optimizer = model.configure_optimizers(0.1, 1e-3, (0.9, 0.99), device_type="cuda")
        self._model = torch.compile(model) if compiled else model

    def loss(self, rows: torch.Tensor) -> torch.Tensor:
        """A row is one token longer than the context."""
        rows = rows.pin_memory().to(self._device, non_blocking=True) if self._device == "cuda" else rows
        with torch.autocast(self._device, torch.bfloat16, enabled=self._bf16):
            return self._model(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())[1]

    def step(self, rows: torch.Tensor, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self.loss(rows).backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
