"""Turning a run into a model that plain transformers loads, and taking that to a folder, a bucket or the Hub."""
