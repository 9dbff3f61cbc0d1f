"""A checkpoint as a folder that plain transformers, or PEFT, loads."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from transformers import GenerationConfig, PreTrainedTokenizerBase

from toolkit.data.chat import stop_token_ids
from toolkit.errors import RunError
from toolkit.models.blueprint import Blueprint
from toolkit.runs.checkpoints import Checkpoint, DamagedCheckpoint
from toolkit.runs.folder import RunFolder
from toolkit.runs.patience import describe, patiently
from toolkit.runs.record import MODEL
from toolkit.runs.writer import RunWriter
from toolkit.training.checkpoint.layout import WEIGHTS
from toolkit.training.checkpoint.reader import CheckpointReader

_SHARD_BYTES = 2 * 10**9


def export_result(writer: RunWriter, step: int, blueprint: Blueprint, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the run's `model/`. It needs no GPU and no process group, and memory for about two shards."""
    folder, is_adapter = writer.folder, blueprint.recipe.lora is not None
    checkpoint = Checkpoint(folder, writer.record.run_id, step)
    transformers.logging.disable_progress_bar()
    with _explaining_lack_of_room(folder), folder.scratch() as scratch:
        try:
            weights = _read_weights(CheckpointReader(checkpoint), scratch)
        except DamagedCheckpoint as error:
            is_last = step == writer.record.step
            raise RunError(
                f"{folder.location}/{checkpoint.name}",
                f"the result cannot be made from this checkpoint: {error}.",
                "Run the same command again."
                if is_last
                else "Restore it, or add training.load_best_model_at_end=false to take the last step instead.",
            ) from error
        (target := scratch / MODEL).mkdir()
        (_save_adapter if is_adapter else _save_model)(weights, blueprint, target)
        _generation_config(blueprint, tokenizer).save_pretrained(target)
        _save_tokenizer(blueprint, tokenizer, target)

        def publish() -> None:
            writer.lease.confirm()
            folder.publish(target, MODEL, last="adapter_config.json" if is_adapter else "config.json")

        patiently(publish, folder.location, f"Writing {MODEL}/")


@contextmanager
def _explaining_lack_of_room(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers pass the system's errors on as text.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        room = "in the temporary folder, or set TMPDIR to another" if folder.is_remote else "on its disk"
        raise RunError(
            folder.location,
            f"{MODEL}/ could not be written: {describe(error)}",
            f"The training is saved. Make room for twice the model {room}, and run the same command again.",
        ) from error


def _read_weights(reader: CheckpointReader, scratch: Path) -> dict[str, torch.Tensor]:
    """Beyond one shard's worth, each tensor is backed by a file, so the system can page out what does not fit."""
    weights, held = {}, 0
    for index, (name, stored) in enumerate(reader.tensors.items()):
        if name.startswith(WEIGHTS):
            values = reader.empty(name)
            reader.load_into({name: values})
            if (held := held + values.nbytes) > _SHARD_BYTES and values.nbytes:
                (path := scratch / f"{index}.bin").write_bytes(values.reshape(-1).view(torch.uint8).numpy().data)
                values = torch.from_file(str(path), shared=False, size=math.prod(stored.shape), dtype=values.dtype)
            weights[name.removeprefix(WEIGHTS)] = values.view(stored.shape)
    return weights


def _save_model(weights: dict[str, torch.Tensor], blueprint: Blueprint, target: Path) -> None:
    model = blueprint.outline()
    # A tensor with several names is stored under its first.
    if model.load_state_dict(weights, strict=False, assign=True).missing_keys:
        model.tie_weights()
    model.generation_config = GenerationConfig()
    model.save_pretrained(target, max_shard_size=_SHARD_BYTES)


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
