"""The launchers of several nodes: a roll call before the run, and one verdict after it."""
