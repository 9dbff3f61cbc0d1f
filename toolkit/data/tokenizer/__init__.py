"""The run's tokenizer: loaded or learnt, with its added tokens and chat template."""

from toolkit.data.tokenizer.identity import fingerprint
from toolkit.data.tokenizer.learning import unknown_characters
from toolkit.data.tokenizer.loading import load_tokenizer

__all__ = ["fingerprint", "load_tokenizer", "unknown_characters"]
