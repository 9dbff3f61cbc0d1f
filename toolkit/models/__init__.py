"""Building the model that a recipe describes."""
