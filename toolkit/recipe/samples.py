"""The `samples` section."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from toolkit.recipe.section import Section


class SamplesConfig(Section):
    """Text for the model to continue, or to answer under `sft`, at each evaluation and when the run ends."""

    prompts: list[str] = Field(min_length=1)
    """One sample is drawn for each."""
    max_new_tokens: PositiveInt = 200
    """The longest sample."""
    temperature: NonNegativeFloat = 0.8
    """0 always takes the likeliest token."""
    top_k: PositiveInt | None = None
    """Draw among this many of the likeliest tokens."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Draw among the likeliest tokens whose probabilities add up to this."""
