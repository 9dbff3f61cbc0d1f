"""The `model` and `lora` sections."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from toolkit.recipe.section import Location, Section


class ModelConfig(Section):
    """The model: `architecture` builds one from scratch, and `name` starts from weights."""

    architecture: str | None = None
    """Any causal-LM `model_type` of transformers, such as `gpt2` or `llama`."""
    name: Location | None = None
    """A Hub id, a model folder or a finished run."""
    revision: str | None = None
    """The Hub branch, tag or commit of `name`."""
    quantization: Literal["nf4", "fp4", "int8"] | None = None
    """Hold the frozen weights in 4 or 8 bits with bitsandbytes, and train an adapter on them (QLoRA)."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Keys of the architecture's config class. The vocabulary size follows the tokenizer."""


class LoraConfig(Section):
    """Train a LoRA adapter and freeze the rest. Names and meanings are those of `peft.LoraConfig`."""

    r: PositiveInt = 8
    """The rank."""
    lora_alpha: PositiveFloat = 8
    """Updates are scaled by `lora_alpha / r`."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    target_modules: list[str] | str | None = None
    """Module names, a regular expression, or `all-linear`. The default is PEFT's choice for the architecture."""
    exclude_modules: list[str] | str | None = None
    """Modules to leave out although they match."""
    modules_to_save: list[str] | None = None
    """Modules that are trained in full and saved with the adapter."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which of the model's biases are trained."""
    use_rslora: bool = False
    """Scale by `lora_alpha / sqrt(r)`."""
    use_dora: bool = False
    """Learn each weight's magnitude apart from its direction (DoRA)."""
    init_lora_weights: bool | Literal["gaussian", "orthogonal"] = True
    """How the adapter starts."""
    layers_to_transform: list[NonNegativeInt] | NonNegativeInt | None = None
    """Adapt only the blocks with these indices."""
    layers_pattern: list[str] | str | None = None
    """The name of the list of blocks, where PEFT does not know it."""
    rank_pattern: dict[str, PositiveInt] = Field(default_factory=dict)
    """Another rank for some modules."""
    alpha_pattern: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Another `lora_alpha` for some modules."""
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    """Accepted so that a PEFT config can be pasted in."""
