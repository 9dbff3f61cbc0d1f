"""Typed recipes and their YAML. Nothing here imports torch."""
