"""Loading a run, a model folder, an adapter or a Hub model for use."""

from pathlib import Path

import peft
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from toolkit.errors import InputError
from toolkit.runs.pretrained import locate


def load_for_inference(name: str, place: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    transformers.logging.disable_progress_bar()
    folder = locate(name, place, weights=True)
    if not (folder / "adapter_config.json").exists():
        return _load_whole(folder, name, place, dtype).to(device).eval()
    adapter = peft.PeftConfig.from_pretrained(str(folder))
    base_name = adapter.base_model_name_or_path
    base_folder = locate(base_name, f"the base model of {name}", adapter.revision, weights=True)
    model = _load_whole(base_folder, base_name, place, dtype)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    tokens = len(load_saved_tokenizer(name, place))
    if tokens > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(tokens, mean_resizing=False)  # The adapter holds the new rows.
    return peft.PeftModel.from_pretrained(model, str(folder)).to(device).eval()


def load_saved_tokenizer(name: str, place: str) -> PreTrainedTokenizerBase:
    folder = locate(name, place)
    if (folder / "adapter_config.json").exists() and not (folder / "tokenizer_config.json").exists():
        adapter = peft.PeftConfig.from_pretrained(str(folder))
        folder = locate(adapter.base_model_name_or_path, f"the base model of {name}", adapter.revision)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(place, f"{name} has no usable tokenizer.", "Name a run or a model folder.") from error


def _load_whole(folder: Path, name: str, place: str, dtype: torch.dtype) -> PreTrainedModel:
    try:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = f"{name} cannot be loaded: {str(error).partition(chr(10))[0]}"
        raise InputError(place, cause, "Name a causal language model in transformers' format.") from error
