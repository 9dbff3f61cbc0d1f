"""The Trainer subclass, its loss, its batches and its callbacks."""
