"""A checkpoint as a folder that plain transformers, or PEFT, loads."""

import copy
import math
from pathlib import Path

import torch
import transformers
from transformers import GenerationConfig, PreTrainedTokenizerBase

from toolkit.data.chat import stop_token_ids
from toolkit.errors import RunError
from toolkit.models.blueprint import Blueprint
from toolkit.runs.checkpoints import Checkpoint, DamagedCheckpoint
from toolkit.runs.patience import patiently
from toolkit.runs.record import MODEL
from toolkit.training.checkpoint.layout import WEIGHTS
from toolkit.training.checkpoint.reader import CheckpointReader

_SHARD_SIZE = "2GB"


def export_result(checkpoint: Checkpoint, blueprint: Blueprint, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the run's `model/`. It needs no GPU and no process group, and memory for one shard at a time."""
    folder, is_adapter = checkpoint.folder, blueprint.recipe.lora is not None

    def write() -> None:
        with folder.scratch() as scratch:
            weights = _read_weights(CheckpointReader(checkpoint), scratch)
            (target := scratch / MODEL).mkdir()
            (_save_adapter if is_adapter else _save_model)(weights, blueprint, target)
            _generation_config(blueprint, tokenizer).save_pretrained(target)
            _save_tokenizer(blueprint, tokenizer, target)
            folder.publish(target, MODEL, last="adapter_config.json" if is_adapter else "config.json")

    transformers.logging.disable_progress_bar()
    try:
        patiently(write, folder.location, f"Writing {MODEL}/")
    except DamagedCheckpoint as error:
        raise RunError(
            f"{folder.location}/{checkpoint.name}",
            f"the result cannot be made from this checkpoint: {error}.",
            "Run the same command again; if this was the best step, add training.load_best_model_at_end=false.",
        ) from error


def _read_weights(reader: CheckpointReader, scratch: Path) -> dict[str, torch.Tensor]:
    """Each tensor is backed by a file, so the system can page out what does not fit in memory."""
    weights = {}
    for index, (name, stored) in enumerate(reader.tensors.items()):
        if name.startswith(WEIGHTS):
            dtype, path = reader.dtype(name), scratch / f"{index}.bin"
            values = reader.empty(name)
            reader.load_into({name: values})
            values.reshape(-1).view(torch.uint8).numpy().tofile(path)
            mapped = torch.from_file(str(path), shared=False, size=math.prod(stored.shape), dtype=dtype)
            weights[name.removeprefix(WEIGHTS)] = mapped.view(stored.shape)
    return weights


def _save_model(weights: dict[str, torch.Tensor], blueprint: Blueprint, target: Path) -> None:
    model = blueprint.outline()
    # A tensor with several names is stored under its first.
    if model.load_state_dict(weights, strict=False, assign=True).missing_keys:
        model.tie_weights()
    model.generation_config = GenerationConfig()
    model.save_pretrained(target, max_shard_size=_SHARD_SIZE)


def _save_adapter(weights: dict[str, torch.Tensor], blueprint: Blueprint, target: Path) -> None:
    model = blueprint.outline()
    model.save_pretrained(target, state_dict=model.state_dict() | weights, save_embedding_layers=False)
    (target / "README.md").unlink(missing_ok=True)  # PEFT's card is a form with every field left blank.


def _generation_config(blueprint: Blueprint, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """The base model's own, made to stop at the tokens that this run has taught it to end with."""
    has_own = blueprint.weights is not None and (blueprint.weights / "generation_config.json").exists()
    config = GenerationConfig.from_pretrained(blueprint.weights) if has_own else GenerationConfig()
    own_stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    stops = [token for token in dict.fromkeys([*stop_token_ids(tokenizer), *own_stops]) if token is not None]
    config.eos_token_id = stops if len(stops) > 1 else stops[0]
    config.bos_token_id, config.pad_token_id = tokenizer.bos_token_id, tokenizer.pad_token_id
    # Old configs name a temperature without sampling, which transformers now refuses to save.
    config.do_sample = (
        config.do_sample or any(getattr(config, key) for key in ("temperature", "top_p", "top_k")) or None
    )
    return config


def _save_tokenizer(blueprint: Blueprint, tokenizer: PreTrainedTokenizerBase, target: Path) -> None:
    if blueprint.weights is None:
        # A model from scratch has seen no position beyond a row, whatever its config would allow.
        tokenizer = copy.copy(tokenizer)
        tokenizer.model_max_length = blueprint.recipe.data.sequence_length
    tokenizer.save_pretrained(target)
