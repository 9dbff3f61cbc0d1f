"""Where a run's processes come from: our own launcher, or an outside one. Nothing here imports torch."""
