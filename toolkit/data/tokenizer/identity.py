"""Telling whether two tokenizers give the same ids."""

import json
from typing import TYPE_CHECKING

from toolkit.data.hashing import digest

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def fingerprint(tokenizer: "PreTrainedTokenizerBase") -> str:
    """A hash of everything that decides ids. It is the same in any process and folder, and after a save and load."""
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    deciding = [
        [backend[stage] for stage in ("added_tokens", "normalizer", "pre_tokenizer", "model")],
        # Loading may rebuild the post-processor in another form, so its effect stands for it.
        tokenizer.encode(tokenizer.eos_token or ""),
        tokenizer.special_tokens_map,
        tokenizer.chat_template or None,
        tokenizer.split_special_tokens,
        tokenizer.sanitize_control_tokens,
    ]
    return digest(deciding)
