"""A checkpoint as a folder that plain transformers, or PEFT, loads."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from torch import nn

from toolkit.recipe.release import WeightType
from toolkit.release import shards
from toolkit.release.origins import Base
from toolkit.release.setup import Setup
from toolkit.runs.checkpoints import Checkpoint, DamagedCheckpoint
from toolkit.runs.pretrained import ADAPTER_CONFIG
from toolkit.training.checkpoint.layout import WEIGHTS
from toolkit.training.checkpoint.reader import CheckpointReader
from toolkit.upstream.weight_modes import share_weights_like


def write_checkpoint(checkpoint: Checkpoint, setup: Setup, target: Path, dtype: WeightType = "float32") -> None:
    """It needs no GPU, no process group and no base model, and memory for about one shard."""
    transformers.logging.disable_progress_bar()
    model = setup.blueprint.outline()
    tensors = _learnt_tensors(CheckpointReader(checkpoint), model)
    target.mkdir()
    if setup.base and setup.blueprint.recipe.lora:
        model.save_pretrained(target, state_dict=model.state_dict() | dict(tensors), save_embedding_layers=False)
        (target / "README.md").unlink(missing_ok=True)  # PEFT's card is a form with every field left blank.
        name_base(target / ADAPTER_CONFIG, setup.base, target / ADAPTER_CONFIG)
        share_weights_like(target / ADAPTER_CONFIG)
    else:
        shards.write_weights(model, tensors, target, dtype, shards.SHARD_BYTES)
        shards.write_config(model, target, dtype)
    setup.write_companions(target)


def name_base(adapter_config: Path, base: Base, target: Path) -> None:
    settings = json.loads(adapter_config.read_bytes())
    settings |= {"base_model_name_or_path": base.name, "revision": base.revision}
    target.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _learnt_tensors(reader: CheckpointReader, model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """A tensor with several names is stored under its first."""
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, outline in model.state_dict().items():
        if (stored := WEIGHTS + name) in reader.tensors:
            reader.load_into({stored: (values := torch.empty(outline.shape, dtype=reader.dtype(stored)))})
            yield name, values
        elif name in trained:
            raise DamagedCheckpoint(f"it has no {name}")
