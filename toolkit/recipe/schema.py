"""The whole recipe."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from toolkit.recipe.data import DataConfig, TokenizerConfig
from toolkit.recipe.model import LoraConfig, ModelConfig
from toolkit.recipe.parallel import ParallelConfig
from toolkit.recipe.section import Location, Section
from toolkit.recipe.training import TrainingConfig


class SamplesConfig(Section):
    """Text for the trained model to continue, or to answer after `sft`, printed when the run ends."""

    prompts: list[str] = Field(min_length=1)
    """One sample is drawn for each."""
    max_new_tokens: PositiveInt = 200
    """The longest sample."""
    temperature: NonNegativeFloat = 0.8
    """0 always takes the likeliest token."""
    top_k: PositiveInt | None = None
    """Draw among this many of the likeliest tokens."""


class Recipe(Section):
    """What to learn. Where it runs is the launch's business."""

    task: Literal["pretrain", "sft"]
    """`pretrain` puts the loss on every token, `sft` on the answers."""
    output_dir: Location
    """The run folder."""
    model: ModelConfig
    tokenizer: TokenizerConfig = Field(default_factory=TokenizerConfig)
    lora: LoraConfig | None = None
    data: DataConfig
    training: TrainingConfig = Field(default_factory=TrainingConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    samples: SamplesConfig | None = None
