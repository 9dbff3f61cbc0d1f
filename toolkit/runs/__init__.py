"""The run folder, on any fsspec filesystem. Nothing here imports torch."""
