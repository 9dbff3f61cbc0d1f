"""Turning a run's checkpoints into a model that plain transformers loads."""
