"""Faster and leaner ways to compute what the model itself would."""
