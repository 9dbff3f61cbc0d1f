"""Training examples as the model gets them, in source order and before packing."""

from toolkit.data.preview.display import show, write_json_line
from toolkit.data.preview.examples import training_examples

__all__ = ["show", "training_examples", "write_json_line"]
